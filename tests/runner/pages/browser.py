"""Headless Chromium, with nothing downloaded and nothing sent anywhere."""

import contextlib
import os
import shutil
import tempfile

from selenium import webdriver

_QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium(*flags):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert binary and driver, "install Chromium and its driver: chromium, chromium-driver"
    os.environ.update(SE_AVOID_STATS="true", SE_OFFLINE="true")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        for flag in (*_QUIET, *as_root, *flags, f"--user-data-dir={profile}"):
            options.add_argument(flag)
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
            browser.set_window_size(1280, 1000)
            yield browser


def texts(browser, selector):
    """The text of the matching elements, read at one instant, since the page replaces them."""
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return [" ".join(text.split()) for text in browser.execute_script(script, selector)]


def complaints(browser):
    """Script errors, refused styles and failed loads since the last call."""
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
