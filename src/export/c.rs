//! The parts of a C file that are written for one fault.

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::arch::Split;
use crate::elf::{self, Module};
use crate::scenario::Hold;

/// Puts what all C files share, and the `tables` of this one, into a template.
pub fn fill(template: &str, tables: &str) -> String {
    let whole = template.replacen("// COMMON\n", include_str!("common.c"), 1);
    whole.replacen("// TABLES\n", tables, 1)
}

pub fn module_of(hold: &Hold) -> Result<&'static Module> {
    let module = elf::module_with_build_id(&hold.build_id);
    module.with_context(|| format!("{} was not seen to load", hold.file))
}

/// The field of a hold that is in the middle of its instruction, or nothing.
pub fn split_field(hold: &Hold, module: &Module) -> String {
    match hold.split {
        true => format!(
            ", .split = {{{}}}",
            Split::operand_in_c(module.code_at(hold.offset))
        ),
        false => String::new(),
    }
}

pub fn table(declaration: &str, rows: impl IntoIterator<Item = String>) -> String {
    let rows = rows
        .into_iter()
        .map(|row| format!("    {{{row}}},\n"))
        .join("");
    format!("static {declaration}[] = {{\n{rows}}};\n")
}

/// A string literal. Question marks are escaped too, since two of them can start a trigraph.
pub fn string(text: &str) -> String {
    let mut literal = String::from('"');
    for byte in text.bytes() {
        match byte {
            b'"' | b'\\' | b'?' => literal.extend(['\\', byte.into()]),
            b' '..=b'~' => literal.push(byte.into()),
            _ => literal += &format!("\\{byte:03o}"),
        }
    }
    literal + "\""
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_literal() {
        assert_eq!(string("a\"\\??/\né1"), r#""a\"\\\?\?/\012\303\2511""#);
    }
}
