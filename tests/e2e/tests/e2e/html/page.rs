//! A report's page as its user sees it: through the mouse, the keys, its text and its pixels.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::devtools::{DEADLINE, Tab};

/// The height of a row of the flame graph.
const ROW: f64 = 20.0;
/// Half of this clears a frame's outline, and the gap beside it.
const EDGE: f64 = 8.0;
const FLAME: &str = "#flame canvas";

pub type Point = [f64; 2];

/// Dropping it checks that the page has logged nothing and asked for nothing but itself.
pub struct Page(Tab);

impl Page {
    pub fn new() -> Self {
        let mut page = Self(Tab::new());
        for domain in ["Log", "Network", "Runtime"] {
            page.0.call(&format!("{domain}.enable"), json!({}));
        }
        page.0.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        page.resize(1200, 1400);
        page.prefer("light");
        page
    }

    pub fn open(file: &Path) -> Self {
        let mut page = Self::new();
        page.load(file);
        page
    }

    pub fn load(&mut self, file: &Path) {
        let encoded = file.as_os_str().as_encoded_bytes().iter().map(|byte| match byte {
            b'/' => "/".to_owned(),
            _ => format!("%{byte:02X}"),
        });
        let url = format!("file://{}", String::from_iter(encoded));
        self.0.call("Page.navigate", json!({"url": url}));
        self.settle();
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.0.call("Emulation.setDeviceMetricsOverride", size);
        self.next_frame();
    }

    pub fn hide_scroll_bars(&mut self) {
        self.0.call("Emulation.setScrollbarsHidden", json!({"hidden": true}));
    }

    pub fn prefer(&mut self, scheme: &str) {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        // The page hears of it some frames later.
        self.eval::<()>(&format!(
            "void (globalThis.turned = new Promise((done) => {{
                const query = matchMedia('(prefers-color-scheme: {scheme})');
                if (query.matches) done();
                query.onchange = () => done();
            }}))"
        ));
        self.0.call("Emulation.setEmulatedMedia", features);
        self.eval::<()>("turned");
        self.next_frame();
    }

    #[track_caller]
    pub fn eval<T: DeserializeOwned>(&mut self, expression: &str) -> T {
        let asked = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.0.call("Runtime.evaluate", asked);
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer}");
        serde_json::from_value(answer["result"]["value"].take()).unwrap()
    }

    fn next_frame(&mut self) {
        self.eval::<()>("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))");
    }

    /// Waits until the page has drawn all that it was asked to.
    fn settle(&mut self) {
        let end = Instant::now() + DEADLINE;
        while !self.eval::<bool>("document.querySelector('main')?.ariaBusy === 'false'") {
            self.check_that_it_is_quiet();
            assert!(Instant::now() < end, "the page is still busy");
            thread::sleep(Duration::from_millis(10));
        }
        self.next_frame();
    }

    fn check_that_it_is_quiet(&self) {
        let of =
            |method: &'static str| self.0.events.iter().filter(move |it| it["method"] == method);
        let logged = ["Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"];
        assert_eq!(Vec::from_iter(logged.into_iter().flat_map(of)), [] as [&Value; 0]);
        let requests = Vec::from_iter(of("Network.requestWillBeSent"));
        assert!(requests.len() <= 1, "{requests:?}");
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
    pub fn point(&mut self, selector: &str, across: f64, down: f64) -> Point {
        let rectangle =
            format!("document.querySelector({}).getBoundingClientRect()", json!(selector));
        self.eval(&format!("((it) => [it.x + it.width * {across}, it.y + {down}])({rectangle})"))
    }

    fn mouse(&mut self, kind: &str, [x, y]: Point, button: &str) {
        let event = json!({"type": kind, "x": x, "y": y, "button": button, "clickCount": 1});
        self.0.call("Input.dispatchMouseEvent", event);
    }

    pub fn hover(&mut self, point: Point) {
        self.mouse("mouseMoved", point, "none");
        self.settle();
    }

    pub fn drag(&mut self, from: Point, to: Point) {
        self.mouse("mouseMoved", from, "none");
        self.mouse("mousePressed", from, "left");
        self.mouse("mouseMoved", to, "left");
        self.mouse("mouseReleased", to, "left");
        self.settle();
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

    /// `keys` are separated by spaces. Each is a character, or a name such as `Shift+ArrowLeft`.
    pub fn press(&mut self, keys: &str) {
        for key in keys.split(' ') {
            let (key, modifiers) = key.strip_prefix("Shift+").map_or((key, 0), |it| (it, 8));
            let text = if key.len() == 1 { key } else { "" };
            let code = if key == "Tab" { 9 } else { 0 };
            for kind in ["keyDown", "keyUp"] {
                let event = json!({
                    "type": kind, "key": key, "text": text, "modifiers": modifiers,
                    "windowsVirtualKeyCode": code,
                });
                self.0.call("Input.dispatchKeyEvent", event);
            }
            self.settle();
        }
    }

    /// Replaces the query, and returns what the page says of its matches.
    pub fn search(&mut self, query: &str) -> String {
        if !self.texts("#search:focus").is_empty() {
            self.press("Enter");
        }
        self.press("/");
        self.0.call("Input.insertText", json!({"text": query}));
        self.settle();
        self.text("#matched")
    }

    /// A point in a row of the flame graph.
    pub fn in_row(&mut self, depth: u32, across: f64) -> Point {
        self.point(FLAME, across, f64::from(depth) * ROW + 3.0)
    }

    /// Moves the mouse down the flame graph, at one place after another, until it is on `name`.
    #[track_caller]
    pub fn find(&mut self, name: &str) -> Point {
        let mut passed = BTreeSet::new();
        for across in [0.15, 0.01, 0.35, 0.55, 0.75, 0.9] {
            for depth in 0.. {
                let point = self.in_row(depth, across);
                self.hover(point);
                match self.text("#tooltip h3") {
                    title if title == name => return self.off_the_edge(point),
                    title if title.is_empty() => break,
                    title => passed.insert(title),
                };
            }
        }
        panic!("{name} is not among {passed:?}")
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
        let [left, top] = self.point(FLAME, 0.0, 0.0);
        // Reading the page's own canvas again and again would make Chromium log advice.
        self.eval(&format!(
            "{{ const copy = new OffscreenCanvas(1, 1).getContext('2d');
                copy.drawImage(document.querySelector('{FLAME}'), {}, {});
                const [r, g, b, a] = copy.getImageData(0, 0, 1, 1).data;
                a === 255 ? `rgb(${{r}}, ${{g}}, ${{b}})` : 'pale' }}",
            (left - x).round(),
            (top - y).round(),
        ))
    }

    pub fn legend_colour(&mut self, place: &str) -> String {
        self.eval(&format!("getComputedStyle(document.querySelector('i.{place}')).backgroundColor"))
    }

    pub fn screenshot(&mut self, file: &Path) {
        let answer = self.0.call("Page.captureScreenshot", json!({}));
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
