//! Reads the frames of a free-threaded Python, which py-spy cannot.
//!
//! `_PyRuntime` begins with a table, `_Py_DebugOffsets`, that says where in the interpreter's
//! records each field is. Only the order of that table depends on the version.

use std::iter::successors;

use super::{PythonThread, frame};
use crate::finding::Frame;
use crate::inspect::Memory;

const COOKIE: &[u8] = b"xdebugpy";
/// A list that changes while it is read may lead in a circle.
const LONGEST_LIST: usize = 4096;
const LONGEST_TEXT: u64 = 1 << 20;
/// A frame with this owner or a higher one is no function's, and marks a call of the interpreter's loop.
const OWNED_BY_INTERPRETER: u8 = 3;

/// At which word of the table each group of fields begins.
struct Layout {
    thread: u64,
    frame: u64,
    code: u64,
    bytes: u64,
    /// Where the GIL's `locked` is; `holder` follows.
    gil: u64,
    /// Each thread runs a copy of its own of the instructions.
    has_copies: bool,
    /// Where a string's width is in its `state`.
    width_bit: u32,
}

const LAYOUTS: [(u64, Layout); 2] = [
    (
        13,
        Layout {
            thread: 19,
            frame: 28,
            code: 34,
            bytes: 64,
            gil: 17,
            has_copies: false,
            width_bit: 2,
        },
    ),
    (
        14,
        Layout {
            thread: 22,
            frame: 31,
            code: 39,
            bytes: 74,
            gil: 18,
            has_copies: true,
            width_bit: 8,
        },
    ),
];

struct FrameReader<'a> {
    memory: &'a Memory,
    runtime: u64,
    layout: &'a Layout,
}

/// `None` unless it is a free-threaded build of a version that is known.
pub fn threads(memory: &Memory, runtime: u64) -> Option<Vec<PythonThread>> {
    const INTERPRETERS_HEAD: u64 = 5;
    const THREADS_HEAD: u64 = 9;
    let is_free_threaded =
        memory.read(runtime, COOKIE.len())? == COOKIE && memory.word(runtime + 16)? == 1;
    let minor = memory.word(runtime + 8)? >> 16 & 0xff;
    let (_, layout) = LAYOUTS
        .iter()
        .find(|(known, _)| is_free_threaded && *known == minor)?;
    let reader = FrameReader {
        memory,
        runtime,
        layout,
    };
    let interpreter = reader.field(runtime, INTERPRETERS_HEAD)?;
    let is_locked = reader.field(interpreter, layout.gil)? as u32 != 0;
    let holder = reader
        .field(interpreter, layout.gil + 1)
        .filter(|_| is_locked);
    let states = reader.list(reader.field(interpreter, THREADS_HEAD)?, layout.thread + 2);
    let thread = |state: u64| {
        Some(PythonThread {
            pointer: reader.field(state, layout.thread + 5)?,
            has_gil: holder == Some(state),
            frames: reader.frames(reader.field(state, layout.thread + 4)?),
        })
    };
    Some(states.filter_map(thread).collect())
}

impl FrameReader<'_> {
    /// The address of the field whose offset is this word of the table.
    fn address(&self, record: u64, word: u64) -> Option<u64> {
        record.checked_add(self.memory.word(self.runtime + 8 * word)?)
    }

    fn field(&self, record: u64, word: u64) -> Option<u64> {
        self.memory.word(self.address(record, word)?)
    }

    fn list(&self, first: u64, next: u64) -> impl Iterator<Item = u64> {
        let records = successors(Some(first), move |&record| self.field(record, next));
        records.take_while(|&record| record != 0).take(LONGEST_LIST)
    }

    fn frames(&self, innermost: u64) -> Vec<Vec<Frame>> {
        let (previous, owner) = (self.layout.frame + 1, self.layout.frame + 5);
        let records = Vec::from_iter(self.list(innermost, previous));
        let is_mark = |&record: &u64| {
            self.field(record, owner)
                .is_none_or(|owner| owner as u8 >= OWNED_BY_INTERPRETER)
        };
        let calls = records.split(is_mark).filter(|call| !call.is_empty());
        calls
            .map(|call| {
                call.iter()
                    .filter_map(|&record| self.frame(record))
                    .collect()
            })
            .collect()
    }

    fn frame(&self, record: u64) -> Option<Frame> {
        const TAG: u64 = 3;
        let Layout {
            frame: own,
            code: of_code,
            bytes,
            ..
        } = *self.layout;
        let code = self.field(record, own + 2)? & !TAG;
        let start = match self.layout.has_copies {
            true => {
                let (copies, index) = (
                    self.field(code, of_code + 10)?,
                    self.field(record, own + 7)? as u32,
                );
                self.memory
                    .word(copies.checked_add(8 + 8 * u64::from(index))?)?
            }
            false => self.address(code, of_code + 9)?,
        };
        let instruction = self.field(record, own + 3)?.checked_sub(start)? / 2;
        let table = self.field(code, of_code + 4)?;
        let length = self.field(table, bytes + 1)?.min(LONGEST_TEXT);
        let table = self
            .memory
            .read(self.address(table, bytes + 2)?, length as usize)?;
        let first_line = self.field(code, of_code + 5)? as i32;
        Some(frame(
            self.text(self.field(code, of_code + 3)?)?,
            &self.text(self.field(code, of_code + 1)?)?,
            first_line.wrapping_add(lines_down(&table, instruction)),
        ))
    }

    fn text(&self, string: u64) -> Option<String> {
        /// What a string has before its characters if any is beyond ASCII.
        const UTF8_FIELDS: u64 = 16;
        let unicode = self.layout.bytes + 3;
        let state = self.field(string, unicode + 1)? >> self.layout.width_bit;
        let (width, is_ascii) = ((state & 7).max(1), state & 1 << 4 != 0);
        let start = self.address(string, unicode + 3)? + if is_ascii { 0 } else { UTF8_FIELDS };
        let length = self.field(string, unicode + 2)?.min(LONGEST_TEXT);
        let bytes = self.memory.read(start, (length * width) as usize)?;
        let number = |unit: &[u8]| {
            unit.iter()
                .rev()
                .fold(0, |sum: u32, &byte| sum << 8 | u32::from(byte))
        };
        bytes
            .chunks(width as usize)
            .map(|unit| char::from_u32(number(unit)))
            .collect()
    }
}

/// How many lines below its function's first the instruction with this index is. Each entry of a
/// location table begins with a byte that has its top bit set, its form, and how many instructions it is for.
fn lines_down(table: &[u8], instruction: u64) -> i32 {
    let (mut lines, mut covered) = (0i32, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        lines = lines.wrapping_add(match entry[0] >> 3 & 15 {
            form @ 10..=12 => i32::from(form) - 10,
            13 | 14 => signed_number(&entry[1..]),
            _ => 0,
        });
        covered += u64::from(entry[0] & 7) + 1;
        if covered > instruction {
            break;
        }
    }
    lines
}

/// Six bits to a byte, the lowest first, with the sign in the very lowest.
fn signed_number(bytes: &[u8]) -> i32 {
    let parts = bytes
        .split_inclusive(|byte| byte & 0x40 == 0)
        .next()
        .unwrap_or_default();
    let number = parts
        .iter()
        .rev()
        .fold(0u32, |sum, byte| sum << 6 | u32::from(byte & 0x3f));
    let size = (number >> 1) as i32;
    if number & 1 == 0 { size } else { -size }
}
