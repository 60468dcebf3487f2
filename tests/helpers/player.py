"""A scripted participant, who reads only the screen and responds by real key presses or touches."""

# Logs each screen that the page draws.
OBSERVER_SCRIPT = """
window.screenLog = [];
new MutationObserver((changes) => {
  for (const node of changes.flatMap((change) => [...change.addedNodes])) {
    if (!node.matches?.(".screen")) continue;
    const getPicture = (selector) =>
      node.querySelector(selector)?.getAttribute("href").slice(1) ?? null;
    window.screenLog.push({
      time: performance.now() / 1000,
      text: node.querySelector(".text")?.textContent ?? "",
      caption: node.querySelector(".caption")?.textContent ?? "",
      left: getPicture("[data-side=left] .stimulus"),
      right: getPicture("[data-side=right] .stimulus"),
      frame: getPicture(".option .frame"),
      chosen: getPicture(".chosen .stimulus"),
      above: getPicture(".above .stimulus"),
      centre: getPicture(".centre"),
      buttons: [...node.querySelectorAll("button[data-side]")]
        .map((b) => [b.dataset.side, b.textContent]),
    });
  }
}).observe(document, { childList: true, subtree: true });
"""
KEYS = {"left": "f", "right": "j"}
CORRECT_ANSWERS = ("No, but", "A picture's chance", "The picture that")


class Player:
    """`screens` logs every screen, with the side that was `pressed` on it."""

    def __init__(self, page, rng, misses=(), touch=False, quiz_errors=0):
        self.page, self.rng, self.misses, self.touch = page, rng, misses, touch
        self.quiz_errors, self.screens, self.choice_count, self.screen_index = quiz_errors, [], 0, 0

    def press(self, side):
        if self.touch:
            box = self.page.evaluate(
                f"document.querySelector('[data-side={side}]').getBoundingClientRect().toJSON()"
            )
            self.page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        else:
            self.page.keyboard.press(KEYS[side])

    def read_screen(self):
        self.page.wait_for_function(
            "k => window.screenLog.length > k", arg=self.screen_index, timeout=20_000
        )
        self.screens.append(self.page.evaluate("k => window.screenLog[k]", self.screen_index))
        self.screen_index += 1
        return self.screens[-1]

    def reload(self):
        self.page.reload()
        self.screen_index = 0

    def play(self, until=lambda screen: "finished" in screen["text"]):
        while not until(screen := self.read_screen()):
            assert "cannot go on" not in screen["text"], self.page.inner_text("body")
            if "scanner" in screen["text"]:
                self.page.keyboard.press("5")
            elif screen["buttons"]:
                self.press(self._select_button(screen))
            elif screen["left"] and not screen["chosen"]:
                self.choice_count += 1
                screen["pressed"] = None
                if self.choice_count not in self.misses:
                    screen["pressed"] = str(self.rng.choice(list(KEYS)))
                    self.press(screen["pressed"])
        return screen

    def _select_button(self, screen):
        right = [side for side, label in screen["buttons"] if label.startswith(CORRECT_ANSWERS)]
        if right and self.quiz_errors:
            self.quiz_errors -= 1
            return "left" if right == ["right"] else "right"
        return right[0] if right else "right"

    def get_decisions(self):
        """Each screen that required a choice, and the two that followed it."""
        return [
            self.screens[index : index + 3]
            for index, screen in enumerate(self.screens)
            if "pressed" in screen
        ]
