from browsers import browser, page, patient, url  # noqa: F401
