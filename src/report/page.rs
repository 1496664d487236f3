//! Builds terminal text. Whatever goes through here stays text, whatever bytes a library printed.

use anstyle::{AnsiColor, Style};
use textwrap::core::display_width;
use textwrap::{Options, WordSplitter};

const COLUMNS: usize = 80;
const GAP: usize = 2;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const CAUTION: Style = AnsiColor::Yellow.on_default();

/// Spells out the characters that a terminal would obey instead of showing.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        // Besides the control characters, those that reverse the direction of writing.
        let reverses = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let is_noncharacter = matches!(c, '\u{fffe}' | '\u{ffff}');
        if c == '\t' {
            shown.push(' ');
        } else if c.is_control() || reverses || is_noncharacter {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[derive(Default)]
pub struct Page {
    pub text: String,
}

impl Page {
    /// Wraps at spaces, and keeps the indentation. A word is never broken, however long.
    pub fn line(&mut self, style: Style, text: &str) {
        let text = printable(text);
        let words = text.trim_start();
        let indent = &text[..text.len() - words.len()];
        self.wrapped(style, indent, words);
    }

    /// For what must stay one line, such as a command to paste.
    pub fn verbatim(&mut self, text: &str) {
        self.text += printable(text).trim_end();
        self.text.push('\n');
    }

    /// A line that a library or a program printed.
    pub fn quote(&mut self, indent: usize, text: &str) {
        self.wrapped(PLAIN, &format!("{:indent$}| ", ""), &printable(text));
    }

    /// `words` follow `lead`, and further lines start below the first of them.
    fn wrapped(&mut self, style: Style, lead: &str, words: &str) {
        let margin = " ".repeat(display_width(lead));
        let options = Options::new(COLUMNS.saturating_sub(margin.len()))
            .break_words(false)
            .word_splitter(WordSplitter::NoHyphenation);
        for (index, line) in textwrap::wrap(words, options).iter().enumerate() {
            let line = format!("{}{line}", if index == 0 { lead } else { &margin });
            self.text += &format!("{style}{}{style:#}\n", line.trim_end());
        }
    }

    /// A blank line and a heading.
    pub fn section(&mut self, style: Style, title: &str) {
        self.text.push('\n');
        self.line(style, title);
    }

    /// Aligned columns, of which the last wraps. Where that would leave it too little room, each
    /// row's cells run on after its first. No rows print nothing.
    pub fn table(&mut self, indent: usize, rows: impl IntoIterator<Item = Vec<String>>) {
        const NARROWEST: usize = 36;
        let rows = printable_rows(rows);
        let widths = column_widths(&rows);
        let Some((&last, others)) = widths.split_last() else {
            return;
        };
        let lead = indent + others.iter().map(|width| width + GAP).sum::<usize>();
        let aligned = if lead + last.min(NARROWEST) <= COLUMNS {
            others
        } else {
            &others[..others.len().min(1)]
        };
        for row in &rows {
            let (first, rest) = row.split_at(aligned.len().min(row.len()));
            let rest = rest.join("  ");
            self.wrapped(PLAIN, &align(indent, first, aligned), rest.trim_end());
        }
    }

    pub fn fits(indent: usize, rows: &[Vec<String>]) -> bool {
        let widths = column_widths(rows).into_iter();
        indent + widths.map(|width| width + GAP).sum::<usize>() <= COLUMNS + GAP
    }

    /// Aligned columns that never wrap, for a table that is read downwards.
    pub fn grid(&mut self, indent: usize, rows: impl IntoIterator<Item = Vec<String>>) {
        let rows = printable_rows(rows);
        let widths = column_widths(&rows);
        for row in &rows {
            self.verbatim(&align(indent, row, &widths));
        }
    }

    /// A section that is a table, or nothing if there are no rows.
    pub fn titled_table(&mut self, title: &str, rows: impl IntoIterator<Item = Vec<String>>) {
        let mut rows = rows.into_iter().peekable();
        if rows.peek().is_some() {
            self.section(BOLD, title);
            self.table(2, rows);
        }
    }
}

fn printable_rows(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let cells = |row: Vec<String>| row.iter().map(|cell| printable(cell)).collect();
    rows.into_iter().map(cells).collect()
}

fn column_widths(rows: &[Vec<String>]) -> Vec<usize> {
    let mut widths = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = display_width(cell).max(*width);
        }
    }
    widths
}

fn align(indent: usize, cells: &[String], widths: &[usize]) -> String {
    let mut line = " ".repeat(indent);
    for (cell, width) in cells.iter().zip(widths) {
        line += cell;
        line += &" ".repeat(width + GAP - display_width(cell));
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_column_wraps_and_a_long_path_stays_whole() {
        let path = "/a-b".repeat(30);
        let mut page = Page::default();
        page.table(2, [vec!["cause".into(), "word ".repeat(20) + &path]]);
        let lines: Vec<&str> = page.text.lines().collect();
        assert!(lines[0].starts_with("  cause  word") && lines[0].len() <= COLUMNS);
        assert!(lines[1].starts_with("         word"));
        assert_eq!(lines[2].trim_start(), path);
    }
}
