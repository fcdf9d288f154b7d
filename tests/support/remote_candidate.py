"""In a module of its own, so that its code version is not that of the steps that call it."""


class Shouter:
    async def shout(self, text):
        return text.upper()
