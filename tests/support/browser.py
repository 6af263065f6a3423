"""Playwright helpers for tests of the web pages."""

from contextlib import contextmanager

BROWSER_TIMEOUT_MS = 60_000

INSPECT_PAGE_SCRIPT = """() => {
    const queryAll = (selector) => [...document.querySelectorAll(selector)];
    for (const details of queryAll("details")) details.open = true;
    return {
        width: document.documentElement.scrollWidth,
        unlabelled: queryAll("input, select, textarea")
            .filter((field) => !field.labels.length).length,
        images: queryAll("main img").length,
    };
}"""
"""A script that expands all <details> elements and then measures the page.

It returns the page width and the numbers of unlabelled fields and of images in the main content.
The pages have no such images, so any image comes from injected markup.
"""


@contextmanager
def open_browser_page(browser, url, **options):
    """Yield a page in a new browser context whose base URL is `url`.

    The test fails on an uncaught script error or a Content Security Policy violation.
    """
    context = browser.new_context(base_url=url, **options)
    context.set_default_timeout(BROWSER_TIMEOUT_MS)
    page, errors = context.new_page(), []
    page.on("pageerror", errors.append)
    page.on(
        "console", lambda message: "Security Policy" in message.text and errors.append(message.text)
    )
    try:
        yield page
    finally:
        context.close()
    assert errors == []


def click_button(scope, name):
    """Click the button `name` inside `scope`, which is a Playwright page or locator."""
    scope.get_by_role("button", name=name, exact=True).click()


def click_and_confirm(page, scope, name):
    """Click the button `name` inside `scope`, and accept the confirmation dialog that it opens."""
    page.once("dialog", lambda dialog: dialog.accept())
    click_button(scope, name)
