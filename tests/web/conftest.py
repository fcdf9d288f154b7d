from browsers import browser, launched, page, url  # noqa: F401
