"""What the browser tests read off TensorBoard."""

from contextlib import suppress

from playwright.sync_api import Error

from support.program import wait_for

_TITLES = """() => [...(document.querySelector('tr-ui-timeline-view')?.model?.getDescendantEvents() ?? [])]
    .map(event => event.title)"""


def slices_drawn(page, link):
    page.goto(link)

    def drawn():
        page.wait_for_timeout(300)
        with suppress(Error):  # Its frames navigate several times as it loads.
            return next((found for frame in page.frames if "forward" in (found := frame.evaluate(_TITLES))), None)

    return set(wait_for(drawn, 90))
