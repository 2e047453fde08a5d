//! Fits text into a number of terminal columns.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Takes the middle out, since both ends of a qualified name or a path tell something.
pub fn shortened(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let head = width.saturating_sub(1) / 3;
    let tail = fitting(text.chars().rev(), width.saturating_sub(head + 1));
    fitting(text.chars(), head).into_iter().chain(['…']).chain(tail.into_iter().rev()).collect()
}

/// The first characters, as far as they fit into `room` columns.
pub(crate) fn fitting(chars: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
    let fits =
        |c: &char| room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_some();
    chars.take_while(fits).collect()
}

/// Breaks at spaces. A word that is longer than a line is shortened.
pub fn wrapped(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ').map(|word| shortened(word, width)) {
        match lines.last_mut().filter(|line| line.width() + word.width() < width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word),
        }
    }
    lines
}
