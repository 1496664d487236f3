//! The source keeps to the layers that `docs/architecture.md` lists.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::support::ROOT;

/// A Rust file, with its path from `src`.
struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    /// The top-level module that it belongs to.
    fn module(&self) -> &str {
        let first = self.path.iter().next().unwrap().to_str().unwrap();
        first.trim_end_matches(".rs")
    }

    /// How many modules lie between it and the crate's root, itself included.
    fn depth(&self) -> usize {
        self.path.iter().count() - usize::from(self.path.ends_with("mod.rs"))
    }

    /// Its code without comments, and with each string emptied.
    fn code(&self) -> String {
        let mut code = String::new();
        let mut rest = self.text.as_str();
        while let Some(next) = rest.chars().next() {
            let through = |end: &str| rest.find(end).map_or(rest.len(), |at| at + end.len());
            let length = if rest.starts_with("//") {
                through("\n")
            } else if let Some(raw) = rest.strip_prefix("r#\"") {
                3 + raw.find("\"#").unwrap() + 2
            } else if rest.starts_with("'\"'") || rest.starts_with("'\\\"'") {
                through("\"'")
            } else if next == '"' {
                string_length(rest)
            } else {
                code.push(next);
                next.len_utf8()
            };
            rest = &rest[length..];
        }
        code
    }

    /// The first name of each path that starts at the crate's root.
    fn uses(&self) -> Vec<String> {
        let code = self.code();
        let mut names = Vec::new();
        for root in ["crate::".to_owned(), "super::".repeat(self.depth().max(1))] {
            for (at, _) in code.match_indices(&root) {
                names.extend(first_names(&code[at + root.len()..]));
            }
        }
        names
    }

    fn calls_ptrace(&self) -> bool {
        self.code()
            .split(|c| !is_in_name(c))
            .any(|word| word == "ptrace" || word == "SYS_ptrace")
    }
}

/// The length of the string literal that `text` starts with.
fn string_length(text: &str) -> usize {
    let mut bytes = text.bytes().enumerate().skip(1);
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => return at + 1,
            _ => {}
        }
    }
    panic!("a string does not end: {text}");
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// `a` for `a::b`, and `a` and `d` for `{a::{b, c}, d}`.
fn first_names(path: &str) -> Vec<String> {
    let name = |text: &str| text.trim().chars().take_while(|&c| is_in_name(c)).collect();
    if !path.starts_with('{') {
        return vec![name(path)];
    }
    let mut names = Vec::new();
    let mut depth = 0;
    for (at, character) in path.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => names.push(name(&path[at + 1..])),
            _ => {}
        }
    }
    names
}

/// Each module's row in the table, from 0 at the top.
fn rows(document: &str) -> BTreeMap<&str, usize> {
    let (_, section) = document.split_once("\n## Layers\n").unwrap();
    section
        .lines()
        .take_while(|line| !line.starts_with("## "))
        .filter(|line| line.starts_with("| `"))
        .enumerate()
        .flat_map(|(row, line)| {
            let cell = line.split('|').nth(1).unwrap();
            cell.split('`')
                .skip(1)
                .step_by(2)
                .map(move |name| (name, row))
        })
        .collect()
}

fn violations(document: &str, sources: &[Source]) -> Vec<String> {
    let rows = rows(document);
    let mut found = Vec::new();
    for &module in rows.keys() {
        if !sources.iter().any(|source| source.module() == module) {
            found.push(format!("{module} is in the table and not in src"));
        }
    }
    for source in sources {
        let (module, path) = (source.module(), source.path.display());
        if module != "tracee" && source.calls_ptrace() {
            found.push(format!("{path} calls ptrace"));
        }
        let Some(own_row) = rows.get(module) else {
            if module != "main" {
                found.push(format!("{path} is in no row"));
            }
            continue;
        };
        for used in source.uses() {
            if rows.get(used.as_str()).is_some_and(|row| row < own_row) {
                found.push(format!("{path} uses {used}, which is above it"));
            }
        }
    }
    found
}

fn sources_in(src: &Path, folder: &Path) -> Vec<Source> {
    let mut sources = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            sources.extend(sources_in(src, &path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push(Source {
                text: std::fs::read_to_string(&path).unwrap(),
                path: path.strip_prefix(src).unwrap().into(),
            });
        }
    }
    sources
}

#[test]
fn each_module_uses_only_its_own_row_and_those_below() {
    let document = std::fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let src = Path::new(ROOT).join("src");
    let sources = sources_in(&src, &src);
    let found = violations(&document, &sources);
    assert!(found.is_empty(), "{found:#?}");
    assert!(sources.iter().any(Source::calls_ptrace));
}

#[test]
fn the_checker_finds_each_kind_of_violation() {
    let document = "\n## Layers\n\
                    | Modules of `src` | Job |\n\
                    | `top` | not `low` |\n\
                    | `tracee`, `low`, `gone` | |\n\
                    ## Other\n\
                    | `stray` | |";
    let sources = [
        ("main.rs", "use crate::top;"),
        ("top.rs", "use crate::{low, tracee::Stop};"),
        ("tracee/mod.rs", "use crate::low; use nix::sys::ptrace;"),
        ("low/words.rs", "// crate::top\nf('\"', \"\\\" ptrace\");"),
        ("low/nested.rs", "use crate::{tracee::{a, top}};"),
        ("low/path.rs", "fn f() { crate::top::f() }"),
        ("low/group.rs", "use crate::{\n tracee::{a, b},\n top,\n};"),
        ("low/mod.rs", "use super::top;"),
        ("low/raw.rs", "fn f() { libc::ptrace(0) }"),
        ("stray.rs", ""),
    ]
    .map(|(path, text)| Source {
        path: path.into(),
        text: text.into(),
    });
    assert_eq!(
        violations(document, &sources),
        [
            "gone is in the table and not in src",
            "low/path.rs uses top, which is above it",
            "low/group.rs uses top, which is above it",
            "low/mod.rs uses top, which is above it",
            "low/raw.rs calls ptrace",
            "stray.rs is in no row",
        ]
    );
}
