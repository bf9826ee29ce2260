"""The status page of a language model's server, in a real browser."""

from selenium.webdriver.common.by import By

from tests.language.support import SMALL, checkpoint, client_of
from tests.pages.browser import complaints, texts
from tests.processes import wait_for
from tests.serve.servers import serving_process


def send(browser, text=""):
    browser.find_element(By.ID, "prompt").send_keys(text)
    browser.find_element(By.ID, "send").click()
    return wait_for(lambda: texts(browser, "#pace")[0])


def test_a_prompt_is_answered_and_the_tiles_count_it(browser, tmp_path):
    (tmp_path / "token").write_text("sesame")
    flags = f"--output_dir={tmp_path}", f"--token_file={tmp_path}/token", "--metrics_port=0"
    with serving_process(f"--ckpt_dir={checkpoint(240)}", *SMALL, *flags) as server:
        browser.get(server.url.replace("//", "//any:sesame@"))
        assert "bearer token" in send(browser, "say sky")
        complaints(browser)
        browser.find_element(By.NAME, "token").send_keys("sesame")
        assert "from step-240" in send(browser)
        asked = {"messages": [{"role": "user", "content": "say sky"}], "max_tokens": 64}
        right = client_of(server, "sesame").chat.completions.create(
            model="default", temperature=0, **asked
        )
        assert texts(browser, "#answer") == [" ".join(right.choices[0].message.content.split())]
        made = f"Tokens{2 * right.usage.completion_tokens}made"
        wait_for(lambda: made in texts(browser, "#language")[0], made, 30)
        assert browser.find_element(By.ID, "prompt").get_property("value") == "say sky"
        assert not complaints(browser)

        browser.get(server.process.url.replace("//", "//any:sesame@"))
        assert f"Prompts go to {server.url}" in send(browser, "say sky")
