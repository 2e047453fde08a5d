//! Draws call trees as flame graphs, in an SVG file that needs no other.

use std::io::{self, Write};

use sgxprof_core::text::{counted, printable};
use unicode_width::UnicodeWidthStr;

use super::call_tree::{CallTree, Children, FrameName, NodeId};
use super::palette::Colour;
use crate::text_width::{fitting, shortened};

const STYLE: &str = include_str!("flame.css");
const SCRIPT: &str = include_str!("flame.js");

/// Lengths are in pixels. flame.js takes them from the picture.
const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 12.0;
const INNER_WIDTH: f64 = WIDTH - 2.0 * MARGIN;
const ROW_HEIGHT: f64 = 17.0;
const LINE_HEIGHT: f64 = 18.0;
/// The width of a character in an 11-pixel monospace font, rounded up.
const CHARACTER_WIDTH: f64 = 6.7;
const PADDING: f64 = 3.0;
/// Renderers refuse more than 32,767, so the rows of a very deep graph are lower.
const MAX_HEIGHT: f64 = 30_000.0;
const MIN_FRAME_WIDTH: f64 = 0.05;
/// This and the next bound one graph's part of the file. The search needs each name whole.
const MAX_FRAMES: usize = 10_000;
const MAX_BYTES_OF_NAMES: usize = 4_000_000;
/// No demangled name is longer.
const MAX_NAME_WIDTH: usize = 16 << 10;

/// One SVG file. Every string is plain text, and may hold any character.
pub struct FlameGraphSvg<'a> {
    pub title: String,
    pub notes: Vec<String>,
    pub legend: &'a [(Colour, &'a str)],
    pub tree: &'a CallTree<FrameName>,
    /// They are drawn one below the other, to one scale.
    pub graphs: &'a [Graph<'a>],
    /// Returns a frame's colour, and what follows its name in the tooltip.
    pub describe: &'a dyn Fn(NodeId) -> (Colour, String),
}

pub struct Graph<'a> {
    pub caption: String,
    /// Returns the total that a frame's width stands for in this graph.
    pub size: &'a dyn Fn(NodeId) -> f64,
}

struct FrameBox {
    node: NodeId,
    x: f64,
    width: f64,
}

/// The frames of one graph, and how many were too narrow to draw.
struct GraphLayout {
    frames: Vec<FrameBox>,
    rows: u32,
    left_out: usize,
}

impl FlameGraphSvg<'_> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let sizes = self.graphs.iter().map(|graph| (graph.size)(NodeId::ROOT));
        let scale = INNER_WIDTH / sizes.fold(f64::MIN_POSITIVE.sqrt(), f64::max);
        let children = self.tree.children_by(|node| self.tree.label(node));
        let layouts =
            Vec::from_iter(self.graphs.iter().map(|graph| self.layout(graph, &children, scale)));
        let rows: u32 = layouts.iter().map(|layout| layout.rows).sum();
        let row = ROW_HEIGHT.min(MAX_HEIGHT / f64::from(rows.max(1)));
        let legend_at = 46.0 + LINE_HEIGHT * self.notes.len() as f64;
        let graphs = f64::from(rows) * row + 2.0 * LINE_HEIGHT * layouts.len() as f64;
        let height = (legend_at + graphs + 1.5 * LINE_HEIGHT).ceil();

        writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="11" data-margin="{MARGIN}" data-character="{CHARACTER_WIDTH}" data-padding="{PADDING}">"#
        )?;
        writeln!(out, "<style>{STYLE}</style>")?;
        writeln!(out, r##"<rect width="{WIDTH}" height="{height}" fill="#fff"/>"##)?;
        line(out, "title", 26.0, &shortened(&printable(&self.title), 100))?;
        for (index, note) in self.notes.iter().enumerate() {
            line(out, "note", 46.0 + LINE_HEIGHT * index as f64, note)?;
        }
        self.write_legend(out, legend_at)?;
        let mut y = legend_at;
        for (graph, layout) in self.graphs.iter().zip(&layouts) {
            let remark = match layout.left_out as u64 {
                _ if layout.frames.is_empty() => " No samples.".into(),
                0 => String::new(),
                count => format!(" Left out: {}.", counted(count, "narrow frame")),
            };
            line(out, "caption", y + 1.5 * LINE_HEIGHT, &format!("{}.{remark}", graph.caption))?;
            y += 2.0 * LINE_HEIGHT + f64::from(layout.rows) * row;
            writeln!(out, r#"<g class="graph">"#)?;
            for frame in &layout.frames {
                self.write_frame(out, frame, y, row)?;
            }
            writeln!(out, "</g>")?;
        }
        line(out, "status", y + LINE_HEIGHT, "")?;
        writeln!(out, r#"<text class="search" x="{}" y="26"/>"#, WIDTH - MARGIN)?;
        writeln!(out, "<script><![CDATA[{SCRIPT}]]></script>\n</svg>")
    }

    fn layout(&self, graph: &Graph, children: &Children, scale: f64) -> GraphLayout {
        let tree = self.tree;
        let width = |node: NodeId| (graph.size)(node) * scale;
        let mut kept: Vec<_> =
            tree.nodes().filter(|node| width(*node) >= MIN_FRAME_WIDTH).collect();
        // A caller is at least as wide as its callee, so it comes first in this order.
        kept.sort_unstable_by(|a, b| {
            let by_depth = (tree.depth(*a), a).cmp(&(tree.depth(*b), b));
            width(*b).total_cmp(&width(*a)).then(by_depth)
        });
        kept.truncate(MAX_FRAMES);
        let mut bytes = 0;
        kept.retain(|node| {
            bytes += tree.label(*node).text.len().min(MAX_NAME_WIDTH);
            bytes <= MAX_BYTES_OF_NAMES
        });
        kept.sort_unstable();
        let (mut frames, mut pending) = (Vec::new(), vec![(NodeId::ROOT, MARGIN)]);
        while let Some((node, mut x)) = pending.pop() {
            if kept.binary_search(&node).is_ok() {
                frames.push(FrameBox { node, x, width: width(node) });
                for &child in children.of(node) {
                    pending.push((child, x));
                    x += width(child);
                }
            }
        }
        let rows = frames.iter().map(|frame| tree.depth(frame.node) + 1).max().unwrap_or(0);
        let left_out = tree.nodes().filter(|node| width(*node) > 0.0).count() - frames.len();
        GraphLayout { frames, rows, left_out }
    }

    fn write_legend(&self, out: &mut dyn Write, y: f64) -> io::Result<()> {
        let mut x = MARGIN;
        for (colour, meaning) in self.legend {
            let (top, text_at) = (y - 10.0, x + 17.0);
            write!(out, r#"<rect x="{x:.0}" y="{top}" width="12" height="12" fill="{colour}"/>"#)?;
            writeln!(out, r#"<text x="{text_at:.0}" y="{y}">{}</text>"#, escape_xml(meaning))?;
            x = text_at + CHARACTER_WIDTH * (meaning.width() + 3) as f64;
        }
        Ok(())
    }

    fn write_frame(
        &self,
        out: &mut dyn Write,
        frame: &FrameBox,
        base: f64,
        row: f64,
    ) -> io::Result<()> {
        let &FrameBox { node, x, width } = frame;
        let (y, height) =
            (base - f64::from(self.tree.depth(node) + 1) * row, row * 16.0 / ROW_HEIGHT);
        let name = shortened(&printable(&self.tree.label(node).text), MAX_NAME_WIDTH);
        let (colour, details) = (self.describe)(node);
        // By this, the graphs zoom together.
        let id = (self.graphs.len() > 1).then(|| format!(r#" data-node="{}""#, node.index()));
        let id = id.unwrap_or_default();
        write!(out, "<g{id}><title>{}\n{}</title>", escape_xml(&name), escape_xml(&details))?;
        write!(
            out,
            r#"<rect x="{x:.3}" y="{y:.2}" width="{width:.3}" height="{height:.2}" fill="{colour}"/>"#
        )?;
        if row >= 12.0 {
            let (x, y) = (x + PADDING, y + height / 2.0 + 4.0);
            write!(out, r#"<text x="{x:.1}" y="{y:.1}">{}</text>"#, label(&name, width))?;
        }
        writeln!(out, "</g>")
    }
}

fn line(out: &mut dyn Write, class: &str, y: f64, text: &str) -> io::Result<()> {
    let text = escape_xml(&shortened(&printable(text), (INNER_WIDTH / CHARACTER_WIDTH) as usize));
    writeln!(out, r#"<text class="{class}" x="{MARGIN}" y="{y:.1}">{text}</text>"#)
}

/// Returns as much of a name as fits into a frame, as XML. flame.js cuts it in the same way.
fn label(name: &str, width: f64) -> String {
    let room = ((width - 2.0 * PADDING) / CHARACTER_WIDTH) as usize;
    match room {
        _ if name.width() <= room => escape_xml(name),
        ..3 => String::new(),
        3..12 => escape_xml(&String::from_iter(fitting(name.chars(), room - 1))) + "…",
        _ => escape_xml(&shortened(name, room)),
    }
}

/// Escapes the content of an element. XML cannot hold control characters, U+FFFE or U+FFFF.
fn escape_xml(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
