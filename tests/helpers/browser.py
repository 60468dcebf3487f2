"""Pages in headless Chromium."""

from contextlib import contextmanager


@contextmanager
def open_page(chromium, address, width=1280, **options):
    """Gives the page, its console errors, and the addresses that it asked for."""
    context = chromium.new_context(viewport={"width": width, "height": 800}, **options)
    page, errors, requests = context.new_page(), [], []
    page.on("console", lambda m: m.type in ("error", "warning") and errors.append(m.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda r: r.url.startswith("data:") or requests.append(r.url))
    page.goto(address)
    try:
        yield page, errors, requests
    finally:
        context.close()
