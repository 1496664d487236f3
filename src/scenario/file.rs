//! Reads and writes scenario and replay files.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};

use anyhow::{Context, Result, anyhow, ensure};
use toml::de::{DeTable, DeValue};
use toml_edit::visit_mut::VisitMut;
use toml_edit::{DocumentMut, Item, KeyMut};

use super::validate::suggestion;
use super::{FORMAT, Scenario};

const MAX_BYTES: u64 = 1 << 20;

impl Scenario {
    /// Reads a file, and makes the paths in it independent of the current folder.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let name = path.display();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "{name} is larger than the limit of 1 MiB"
        );
        let text = String::from_utf8(bytes)
            .with_context(|| format!("{name} is not UTF-8 text; save it as UTF-8"))?;
        let mut scenario = Self::parse(&text).map_err(|error| anyhow!("{name}:{error}"))?;

        let absolute = path::absolute(path)?;
        scenario.resolve_paths(absolute.parent().unwrap_or(&absolute))?;
        Ok(scenario)
    }

    /// Errors start with `LINE:COLUMN: `.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let at = |offset: usize, message: &str| {
            let before = &text[..text.floor_char_boundary(offset)];
            let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
            anyhow!("{}:{column}: {message}", before.matches('\n').count() + 1)
        };
        let placed = |error: toml::de::Error| {
            let offset = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
            at(
                offset,
                &(with_suggestion(error.message()) + &lookalike(&text[offset..])),
            )
        };
        let root = DeValue::Table(DeTable::parse(text).map_err(placed)?.into_inner());

        // A later format is told apart first, since its new keys would look like mistakes.
        let format = root.get("format");
        if let Some(number) = format.and_then(|value| value.get_ref().as_integer())
            && number.as_str() != FORMAT.to_string()
        {
            let format = number.as_str();
            let message =
                format!("this file has format {format}, and this regtest reads format {FORMAT}");
            return Err(at(offset_of(&root, "format"), &message));
        }
        let scenario: Self = toml::from_str(text).map_err(placed)?;
        if format.is_none() {
            return Err(at(
                0,
                &format!("the file must start with `format = {FORMAT}`"),
            ));
        }
        scenario
            .validate()
            .map_err(|mistake| at(offset_of(&root, &mistake.key), &mistake.message))?;
        Ok(scenario)
    }

    /// Writes the file whole or not at all, so that shards can share a folder.
    pub fn write(&self, path: &Path) -> Result<()> {
        let folder = path.parent().unwrap_or(path);
        let write = || -> Result<()> {
            std::fs::create_dir_all(folder)?;
            let text = format!(
                "# Running this file runs the code that it names, as a script would.\n{}",
                self.with_relative_paths(folder)?.to_toml()?
            );
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(folder)?;
            file.write_all(text.as_bytes())?;
            file.persist(path)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn to_toml(&self) -> Result<String> {
        let mut document: DocumentMut = toml::to_string(self)?.parse()?;
        AsPeopleWrite.visit_document_mut(&mut document);
        Ok(document.to_string())
    }
}

/// Keeps arguments on one line, and gives addresses in hexadecimal.
struct AsPeopleWrite;

impl VisitMut for AsPeopleWrite {
    fn visit_table_like_kv_mut(&mut self, mut key: KeyMut, item: &mut Item) {
        match (key.get(), item.as_integer()) {
            ("args", _) if item.is_array_of_tables() => {
                item.make_value();
                key.fmt();
            }
            ("anchor", _) => {
                item.make_value();
                key.fmt();
            }
            ("offset", Some(offset)) => {
                if let Ok(hexadecimal) = format!("{offset:#x}").parse() {
                    *item = Item::Value(hexadecimal);
                }
            }
            _ => self.visit_item_mut(item),
        }
    }
}

/// The absolute path of `file` as seen from `folder`. A bare name that is not there is left for
/// the loader to search for.
pub fn locate(file: &str, folder: &Path) -> Result<String> {
    let path = folder.join(file);
    if file.is_empty() || !(file.contains('/') || path.is_file()) {
        return Ok(file.to_owned());
    }
    path::absolute(path)?
        .into_os_string()
        .into_string()
        .map_err(|path| anyhow!("the path {path:?} is not UTF-8"))
}

/// Where the value at a dotted `key` starts, or the nearest table around it.
fn offset_of(root: &DeValue, key: &str) -> usize {
    let (mut value, mut offset) = (root, 0);
    for part in key.split('.') {
        let inner = match part.parse::<usize>() {
            Ok(index) => value.get(index),
            Err(_) => value.get(part),
        };
        let Some(inner) = inner else {
            break;
        };
        value = inner.get_ref();
        offset = inner.span().start;
    }
    offset
}

/// Text copied from a web page or a word processor has spaces and quotes that only look like TOML's.
fn lookalike(rest: &str) -> String {
    let is_lookalike = |c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’".contains(*c));
    let found = rest
        .chars()
        .take_while(|&c| c != '\n')
        .take(40)
        .find(is_lookalike);
    match found {
        Some(c) => format!(" (U+{:04X} here is not a plain space or quote)", c as u32),
        None => String::new(),
    }
}

/// Serde lists the known names, in backticks, after the unknown one.
fn with_suggestion(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(word) if message.starts_with("unknown ") => {
            message.replacen("unknown field", "unknown key", 1) + &suggestion(word, quoted)
        }
        _ => message
            .replace("expected u32", "expected a whole number")
            .replace("expected usize", "expected a whole number"),
    }
}
