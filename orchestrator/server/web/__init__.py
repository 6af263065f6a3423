"""The HTML pages.

A page reads data through the same service functions as the API. It changes data only by calling the
API from the browser.
"""
