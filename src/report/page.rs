//! Builds terminal text. Whatever goes through here stays text, whatever bytes a library printed.

use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets};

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
    pub fn line(&mut self, style: Style, text: &str) {
        self.text += &format!("{style}{}{style:#}\n", printable(text).trim_end());
    }

    /// A blank line and a heading.
    pub fn section(&mut self, style: Style, title: &str) {
        self.text.push('\n');
        self.line(style, title);
    }

    /// Aligned columns. No rows print nothing.
    pub fn table(&mut self, indent: usize, rows: impl IntoIterator<Item = Vec<String>>) {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).add_rows(
            rows.into_iter()
                .map(|row| row.into_iter().map(|cell| printable(&cell))),
        );
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        for line in table.lines() {
            self.line(PLAIN, &format!("{:indent$}{line}", ""));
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
