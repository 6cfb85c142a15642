"""Headless Chromium that reaches nothing but the page it is sent to, and a server to send it to."""

import os
import shutil
import threading
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from wsikit.viewing.web.server import WebViewer

LAPTOP_PX = 1366, 768
_SWITCHES = (
    "--headless=new",
    "--no-sandbox",  # It cannot start as root with one.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size={},{}".format(*LAPTOP_PX),
)
_ALL_DRAWN = """
const tiles = [...document.querySelectorAll('.leaflet-tile')];
return tiles.length && !document.querySelector('.leaflet-zoom-anim')
    && tiles.every(tile => tile.classList.contains('leaflet-tile-loaded'));
"""


def has_chromium():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start_chromium():
    os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for switch in _SWITCHES:
        options.add_argument(switch)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def wait_for(browser, condition):
    return WebDriverWait(browser, 60, poll_frequency=0.05).until(lambda _: condition())


def wait_until_drawn(browser):
    wait_for(browser, lambda: browser.execute_script(_ALL_DRAWN))


@contextmanager
def serving(path):
    viewer = WebViewer(path)
    thread = threading.Thread(target=viewer.run)
    thread.start()
    try:
        yield viewer
    finally:
        viewer.stop()
        thread.join()
