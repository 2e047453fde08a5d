//! Draws call trees as flame graphs, in an SVG file that needs no other.

use std::fmt;
use std::io::{self, Write};

use sgxprof_core::text::{counted, printable};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::tree::{NodeId, Tree};
use crate::text_width::shortened;

pub const STYLE: &str = include_str!("flame.css");
pub const SCRIPT: &str = include_str!("flame.js");

/// Lengths are in pixels. flame.js takes them from the picture.
const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 12.0;
const INNER: f64 = WIDTH - 2.0 * MARGIN;
const ROW: f64 = 17.0;
const LINE: f64 = 18.0;
/// Of a monospace font of 11 pixels, rounded up.
const CHARACTER: f64 = 6.7;
const PADDING: f64 = 3.0;
/// Renderers refuse more than 32,767, so the rows of a very deep graph are lower.
const MAX_HEIGHT: f64 = 30_000.0;
const MIN_FRAME_WIDTH: f64 = 0.05;
/// In each graph. With the next, it bounds the file's size.
const MAX_FRAMES: usize = 10_000;
const MAX_NAME_WIDTH: usize = 240;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Colour(pub [u8; 3]);

impl Colour {
    /// `part` of the way to `other`.
    pub fn towards(self, other: Self, part: f64) -> Self {
        let mix = |at: usize| f64::from(self.0[at]) * (1.0 - part) + f64::from(other.0[at]) * part;
        Self(std::array::from_fn(|at| mix(at).round() as u8))
    }
}

impl fmt::Display for Colour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [red, green, blue] = self.0;
        write!(f, "#{red:02x}{green:02x}{blue:02x}")
    }
}

/// Every string is plain text, and may hold any character.
pub struct Picture<'a, W> {
    pub title: String,
    pub notes: Vec<String>,
    pub legend: &'a [(Colour, &'a str)],
    pub tree: &'a Tree<W>,
    /// They are drawn one below the other, to one scale.
    pub graphs: &'a [Graph<'a, W>],
    /// A frame's colour, and what follows its name in the tooltip.
    pub describe: &'a dyn Fn(NodeId) -> (Colour, String),
}

pub struct Graph<'a, W> {
    pub caption: String,
    /// What a frame's total comes to in this graph.
    pub size: &'a dyn Fn(&W) -> f64,
}

struct Placed {
    node: NodeId,
    x: f64,
    width: f64,
}

/// The frames of one graph, and how many it goes without.
struct Layout {
    frames: Vec<Placed>,
    rows: u32,
    left_out: usize,
}

impl<W> Picture<'_, W> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let sizes = self.graphs.iter().map(|it| (it.size)(&self.tree[NodeId::ROOT].total));
        let scale = INNER / sizes.fold(f64::MIN_POSITIVE.sqrt(), f64::max);
        let layouts = Vec::from_iter(self.graphs.iter().map(|it| self.layout(it, scale)));
        let rows: u32 = layouts.iter().map(|it| it.rows).sum();
        let row = ROW.min(MAX_HEIGHT / f64::from(rows.max(1)));
        let legend_at = 46.0 + LINE * self.notes.len() as f64;
        let graphs = f64::from(rows) * row + 2.0 * LINE * layouts.len() as f64;
        let height = (legend_at + graphs + 1.5 * LINE).ceil();

        writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="11" data-margin="{MARGIN}" data-character="{CHARACTER}" data-padding="{PADDING}">"#
        )?;
        writeln!(out, "<style>{STYLE}</style>")?;
        writeln!(out, r##"<rect width="{WIDTH}" height="{height}" fill="#fff"/>"##)?;
        line(out, "title", 26.0, &shortened(&printable(&self.title), 100))?;
        for (index, note) in self.notes.iter().enumerate() {
            line(out, "note", 46.0 + LINE * index as f64, note)?;
        }
        self.write_legend(out, legend_at)?;
        let mut y = legend_at;
        for (graph, layout) in self.graphs.iter().zip(&layouts) {
            let remark = match layout.left_out as u64 {
                _ if layout.frames.is_empty() => " No samples.".into(),
                0 => String::new(),
                count => format!(" Left out: {}.", counted(count, "narrow frame")),
            };
            line(out, "caption", y + 1.5 * LINE, &format!("{}.{remark}", graph.caption))?;
            y += 2.0 * LINE + f64::from(layout.rows) * row;
            writeln!(out, r#"<g class="graph">"#)?;
            layout.frames.iter().try_for_each(|it| self.write_frame(out, it, y, row))?;
            writeln!(out, "</g>")?;
        }
        line(out, "status", y + LINE, "")?;
        writeln!(out, r#"<text class="search" x="{}" y="26"/>"#, WIDTH - MARGIN)?;
        writeln!(out, "<script><![CDATA[{SCRIPT}]]></script>\n</svg>")
    }

    fn layout(&self, graph: &Graph<W>, scale: f64) -> Layout {
        let tree = self.tree;
        let width = |node: NodeId| (graph.size)(&tree[node].total) * scale;
        let mut kept: Vec<_> = tree.ids().filter(|it| width(*it) >= MIN_FRAME_WIDTH).collect();
        if kept.len() > MAX_FRAMES {
            // A caller is at least as wide as its callee, so it comes first in this order.
            kept.select_nth_unstable_by(MAX_FRAMES, |a, b| {
                let by_depth = (tree[*a].depth, a).cmp(&(tree[*b].depth, b));
                width(*b).total_cmp(&width(*a)).then(by_depth)
            });
            kept.truncate(MAX_FRAMES);
            kept.sort_unstable();
        }
        let (mut frames, mut pending) = (Vec::new(), vec![(NodeId::ROOT, MARGIN)]);
        while let Some((node, mut x)) = pending.pop() {
            if kept.binary_search(&node).is_ok() {
                frames.push(Placed { node, x, width: width(node) });
                for &child in tree.children(node) {
                    pending.push((child, x));
                    x += width(child);
                }
            }
        }
        let rows = frames.iter().map(|it| tree[it.node].depth + 1).max().unwrap_or(0);
        let left_out = tree.ids().filter(|it| width(*it) > 0.0).count() - frames.len();
        Layout { frames, rows, left_out }
    }

    fn write_legend(&self, out: &mut dyn Write, y: f64) -> io::Result<()> {
        let mut x = MARGIN;
        for (colour, meaning) in self.legend {
            let (top, text_at) = (y - 10.0, x + 17.0);
            write!(out, r#"<rect x="{x:.0}" y="{top}" width="12" height="12" fill="{colour}"/>"#)?;
            writeln!(out, r#"<text x="{text_at:.0}" y="{y}">{}</text>"#, xml(meaning))?;
            x = text_at + CHARACTER * (meaning.width() + 3) as f64;
        }
        Ok(())
    }

    fn write_frame(&self, out: &mut dyn Write, at: &Placed, base: f64, row: f64) -> io::Result<()> {
        let &Placed { node, x, width } = at;
        let (y, height) = (base - f64::from(self.tree[node].depth + 1) * row, row * 16.0 / ROW);
        let name = shortened(&printable(&self.tree.name(node).text), MAX_NAME_WIDTH);
        let (colour, details) = (self.describe)(node);
        write!(out, "<g><title>{}\n{}</title>", xml(&name), xml(&details))?;
        write!(
            out,
            r#"<rect x="{x:.3}" y="{y:.2}" width="{width:.3}" height="{height:.2}" fill="{colour}"/>"#
        )?;
        if row >= 12.0 {
            let (x, y) = (x + PADDING, y + height / 2.0 + 4.0);
            write!(out, r#"<text x="{x:.1}" y="{y:.1}">{}</text>"#, xml(&label(&name, width)))?;
        }
        writeln!(out, "</g>")
    }
}

fn line(out: &mut dyn Write, class: &str, y: f64, text: &str) -> io::Result<()> {
    let text = xml(&shortened(&printable(text), (INNER / CHARACTER) as usize));
    writeln!(out, r#"<text class="{class}" x="{MARGIN}" y="{y:.1}">{text}</text>"#)
}

/// As much of a name's beginning as fits into a frame.
fn label(name: &str, width: f64) -> String {
    let room = ((width - 2.0 * PADDING) / CHARACTER) as usize;
    if name.width() <= room {
        return name.to_owned();
    }
    let mut used = 0;
    let head = name.chars().take_while(|c| {
        used += c.width().unwrap_or(0);
        used < room
    });
    if room < 3 { String::new() } else { head.chain(['…']).collect() }
}

/// Text as an element's content. XML has no way to write control characters, or the last two here.
pub fn xml(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
