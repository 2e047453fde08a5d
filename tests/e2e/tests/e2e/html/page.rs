//! A page as its user sees it: through the mouse, a finger, the keys, its text and its pixels.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;
use std::{fs, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use xtask::browser::{Browser, Scheme};

use super::webdriver::{DEADLINE, Tab};

/// The height of a row of the flame graph.
const ROW: f64 = 20.0;
/// Half of this clears a frame's outline, and the gap beside it.
const EDGE: f64 = 8.0;
/// What WebDriver calls the keys that have no character.
const KEYS: [(&str, char); 11] = [
    ("Backspace", '\u{e003}'),
    ("Tab", '\u{e004}'),
    ("Enter", '\u{e006}'),
    ("Shift", '\u{e008}'),
    ("Escape", '\u{e00c}'),
    ("End", '\u{e010}'),
    ("Home", '\u{e011}'),
    ("ArrowLeft", '\u{e012}'),
    ("ArrowUp", '\u{e013}'),
    ("ArrowRight", '\u{e014}'),
    ("ArrowDown", '\u{e015}'),
];

pub type Point = [f64; 2];

/// Dropping it checks that the page has logged nothing and asked for nothing but itself.
pub struct Page {
    tab: Tab,
    /// The addresses of the files that it was told to load.
    loaded: BTreeSet<String>,
    /// The flame graph that it looks at.
    pub graph: &'static str,
}

impl Page {
    pub fn new(browser: Browser, scheme: Scheme) -> Self {
        println!("In {browser:?}:");
        let tab = Tab::new(browser, scheme);
        let mut page = Self { tab, loaded: BTreeSet::new(), graph: "#flame" };
        page.resize(1200, 1400);
        page
    }

    /// Opens the file in Chromium.
    pub fn open(file: &Path) -> Self {
        Self::new(Browser::Chromium, Scheme::Light).with(file)
    }

    /// Opens the file in one browser after the other.
    pub fn in_each_browser(file: &Path) -> impl Iterator<Item = Self> {
        Browser::ALL.into_iter().map(|browser| Self::new(browser, Scheme::Light).with(file))
    }

    pub fn with(mut self, file: &Path) -> Self {
        self.load(file, "");
        self
    }

    /// Loads a file afresh. `view` follows the `#` of its address.
    pub fn load(&mut self, file: &Path, view: &str) {
        let encoded = file.as_os_str().as_encoded_bytes().iter().map(|&byte| {
            let is_plain = byte.is_ascii_alphanumeric() || b"/.-_".contains(&byte);
            if is_plain { char::from(byte).to_string() } else { format!("%{byte:02X}") }
        });
        let url = format!("file://{}", String::from_iter(encoded));
        self.loaded.insert(url.clone());
        // From the same file, only the view would change.
        self.tab.act("browsingContext.navigate", json!({"url": "about:blank", "wait": "complete"}));
        self.go_to(&format!("{url}#{view}"));
    }

    /// Changes what follows the `#`, as in the address bar.
    pub fn ask_for(&mut self, view: &str) {
        self.change_address(&format!("location.hash = {}", json!(view)));
    }

    /// What follows the `#`.
    pub fn view(&mut self) -> String {
        self.eval("location.hash.slice(1)")
    }

    pub fn reload(&mut self) {
        self.tab.act("browsingContext.reload", json!({"wait": "complete"}));
        self.settle();
    }

    /// Goes back or forward within the page.
    pub fn travel(&mut self, steps: i32) {
        self.change_address(&format!("history.go({steps})"));
    }

    fn change_address(&mut self, statement: &str) {
        self.eval::<()>(&format!(
            "new Promise((done) => {{
                addEventListener('popstate', () => done(), {{ once: true }});
                {statement};
            }})"
        ));
        self.settle();
    }

    fn go_to(&mut self, url: &str) {
        self.tab.act("browsingContext.navigate", json!({"url": url, "wait": "complete"}));
        self.settle();
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let viewport = json!({"viewport": {"width": width, "height": height}});
        self.tab.act("browsingContext.setViewport", viewport);
        self.settle();
    }

    /// Only Chromium can.
    pub fn hide_scroll_bars(&mut self) {
        let overlay = json!({"scrollbarType": "overlay", "contexts": [self.tab.context]});
        self.tab.call("emulation.setScrollbarTypeOverride", overlay);
    }

    #[track_caller]
    pub fn eval<T: DeserializeOwned>(&mut self, expression: &str) -> T {
        let asked = json!({
            "expression": format!("(async () => JSON.stringify((await ({expression})) ?? null))()"),
            "target": {"context": self.tab.context},
            "awaitPromise": true,
        });
        let answer = self.tab.call("script.evaluate", asked);
        let json = answer["result"]["value"].as_str();
        serde_json::from_str(json.unwrap_or_else(|| panic!("{expression}: {answer}"))).unwrap()
    }

    /// Waits until the page has drawn all that it was asked to.
    fn settle(&mut self) {
        const IS_BUSY: &str = "new Promise((done) => requestAnimationFrame(() =>
            setTimeout(() => done(document.querySelector('main')?.ariaBusy === 'true'))))";
        let end = Instant::now() + DEADLINE;
        while self.eval::<bool>(IS_BUSY) {
            self.check_that_it_is_quiet();
            assert!(Instant::now() < end, "the page is still busy");
        }
    }

    fn check_that_it_is_quiet(&self) {
        let is_own = |event: &&Value| {
            let url = event["params"]["request"]["url"].as_str().unwrap_or_default();
            // Firefox's own style sheet holds a font for bullets, and reports its use as a request.
            self.loaded.contains(url.split('#').next().unwrap()) || url.starts_with("data:font/")
        };
        let others = Vec::from_iter(self.tab.events.iter().filter(|event| !is_own(event)));
        assert_eq!(others, [] as [&Value; 0]);
    }

    /// The text of each visible element that matches.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        self.eval(&format!("{all}.filter((it) => it.checkVisibility()).map((it) => it.innerText)"))
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// A point of an element, `across` of the way from its left edge and `down` pixels from its top.
    /// The window scrolls if it does not show the element.
    pub fn point(&mut self, selector: &str, across: f64, down: f64) -> Point {
        self.eval(&format!(
            "((it) => {{
                it.scrollIntoView({{ block: 'nearest' }});
                const {{ x, y, width }} = it.getBoundingClientRect();
                return [x + width * {across}, y + {down}].map(Math.round);
            }})(document.querySelector({}))",
            json!(selector)
        ))
    }

    fn perform(&mut self, source: Value) {
        self.tab.act("input.performActions", json!({"actions": [source]}));
        self.settle();
    }

    /// Moves a `mouse` or a `touch` to `from`. With `to`, it is pressed there and let go at `to`.
    fn pointer(&mut self, kind: &str, from: Point, to: Option<Point>) {
        let go = |[x, y]: Point| json!({"type": "pointerMove", "x": x as i64, "y": y as i64});
        let mut actions = vec![go(from)];
        if let Some(to) = to {
            actions.push(json!({"type": "pointerDown", "button": 0}));
            actions.extend((to != from).then(|| go(to)));
            actions.push(json!({"type": "pointerUp", "button": 0}));
        }
        let device = json!({"pointerType": kind});
        self.perform(
            json!({"type": "pointer", "id": kind, "parameters": device, "actions": actions}),
        );
    }

    pub fn hover(&mut self, point: Point) {
        self.pointer("mouse", point, None);
    }

    pub fn drag(&mut self, from: Point, to: Point) {
        self.pointer("mouse", from, Some(to));
    }

    pub fn tap(&mut self, point: Point) {
        self.pointer("touch", point, Some(point));
    }

    pub fn click(&mut self, selector: &str) {
        let point = self.point(selector, 0.5, 8.0);
        self.drag(point, point);
    }

    /// Selects the part of the timeline between two fractions of its width.
    pub fn select(&mut self, from: f64, to: f64) {
        let [from, to] = [from, to].map(|it| self.point("#timeline", it, 30.0));
        self.drag(from, to);
    }

    /// Chooses the entry of a menu that has this value.
    pub fn choose(&mut self, menu: &str, value: &str) {
        let is_offered = self.eval::<bool>(&format!(
            "((it) => {{
                it.value = {};
                it.dispatchEvent(new Event('change'));
                return it.checkVisibility() && it.selectedIndex > 0;
            }})(document.querySelector({}))",
            json!(value),
            json!(menu)
        ));
        assert!(is_offered, "{menu} does not offer {value}");
        self.settle();
    }

    /// The keys of each chord go down one after the other, and come up together.
    fn strike(&mut self, chords: impl Iterator<Item = Vec<char>>) {
        let both_ways = |keys: Vec<char>| {
            let each =
                |kind| keys.clone().into_iter().map(move |it| json!({"type": kind, "value": it}));
            each("keyDown").chain(each("keyUp").rev())
        };
        let actions = Vec::from_iter(chords.flat_map(both_ways));
        self.perform(json!({"type": "key", "id": "keys", "actions": actions}));
    }

    /// `keys` are separated by spaces. Each is a character, or a name such as `Shift+ArrowLeft`.
    pub fn press(&mut self, keys: &str) {
        let key = |name: &str| {
            KEYS.iter().find(|it| it.0 == name).map_or_else(|| name.parse().unwrap(), |it| it.1)
        };
        for chord in keys.split(' ') {
            self.strike([chord.split('+').map(key).collect()].into_iter());
        }
    }

    /// Replaces the query, and returns what the page says of its matches.
    pub fn search(&mut self, query: &str) -> String {
        if !self.texts("#search:focus").is_empty() {
            self.press("Enter");
        }
        self.press("/");
        self.strike(query.chars().map(|key| vec![key]));
        self.text("#matched")
    }

    /// A point in a row of the flame graph.
    pub fn in_row(&mut self, depth: u32, across: f64) -> Point {
        self.point(self.graph, across, f64::from(depth) * ROW + 3.0)
    }

    /// Moves the mouse onto a frame of that name. The page itself looks down the graph, at one place
    /// after another, since each move of the real mouse takes a frame's time.
    #[track_caller]
    pub fn find(&mut self, name: &str) -> Point {
        let top = self.in_row(0, 0.0)[1];
        let found: Result<Point, BTreeSet<String>> = self.eval(&format!(
            "((canvas, tooltip, passed) => {{
                const {{ x, width, bottom }} = canvas.getBoundingClientRect();
                for (const across of [0.15, 0.01, 0.35, 0.55, 0.75, 0.9]) {{
                    const clientX = Math.round(x + width * across);
                    for (let clientY = {top}; clientY < bottom; clientY += {ROW}) {{
                        canvas.dispatchEvent(new PointerEvent('pointermove', {{ clientX, clientY }}));
                        if (tooltip.hidden) break;
                        passed.push(tooltip.firstChild.textContent);
                        if (passed.at(-1) === {}) return {{ Ok: [clientX, clientY] }};
                    }}
                }}
                return {{ Err: passed }};
            }})(document.querySelector('{} canvas'), document.querySelector('#tooltip'), [])",
            json!(name),
            self.graph,
        ));
        let point = found.unwrap_or_else(|passed| panic!("{name} is not among {passed:?}"));
        let point = self.off_the_edge(point);
        assert_eq!(self.text("#tooltip h3"), name);
        point
    }

    /// Moves the mouse from a point of a frame to one that is clear of that frame's outline and of the
    /// gap to its neighbour. Where an edge falls depends on the samples.
    pub fn off_the_edge(&mut self, [x, y]: Point) -> Point {
        let [left, title, right] = [-EDGE, 0.0, EDGE].map(|step| {
            self.hover([x + step, y]);
            self.text("#tooltip h3")
        });
        let point = match (left == title, right == title) {
            (false, true) => [x + EDGE / 2.0, y],
            (true, false) => [x - EDGE / 2.0, y],
            _ => [x, y],
        };
        self.hover(point);
        point
    }

    /// What the tooltip says of `term`.
    pub fn told(&mut self, term: &str) -> String {
        let mut rows = self.texts("#tooltip dt").into_iter().zip(self.texts("#tooltip dd"));
        rows.find(|row| row.0 == term).map(|row| row.1).unwrap_or_default()
    }

    /// The flame graph's colour at a point, in the words of CSS.
    pub fn colour_at(&mut self, [x, y]: Point) -> String {
        let [left, top] = self.point(self.graph, 0.0, 0.0);
        // Reading the page's own canvas again and again would make Chromium log advice.
        self.eval(&format!(
            "((copy) => {{
                copy.drawImage(document.querySelector('{} canvas'), {}, {});
                const [r, g, b, a] = copy.getImageData(0, 0, 1, 1).data;
                return a === 255 ? `rgb(${{r}}, ${{g}}, ${{b}})` : 'pale';
            }})(new OffscreenCanvas(1, 1).getContext('2d'))",
            self.graph,
            left - x,
            top - y,
        ))
    }

    /// The names at both ends of the graph, at the height of `point`. A zoomed frame is at both.
    pub fn at_both_ends(&mut self, [_, y]: Point) -> [String; 2] {
        [0.02, 0.96].map(|across| {
            let [x, _] = self.in_row(0, across);
            self.hover([x, y]);
            self.text("#tooltip h3")
        })
    }

    pub fn legend_colour(&mut self, place: &str) -> String {
        self.eval(&format!("getComputedStyle(document.querySelector('i.{place}')).backgroundColor"))
    }

    pub fn screenshot(&mut self, file: &Path) {
        let answer = self.tab.act("browsingContext.captureScreenshot", json!({}));
        fs::write(file, BASE64_STANDARD.decode(answer["data"].as_str().unwrap()).unwrap()).unwrap();
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.check_that_it_is_quiet();
        }
    }
}
