//! Where a thread can be held: at an instruction, a line of Python, or a call on a file. These
//! types are part of the replay file format.

use serde::{Deserialize, Serialize};

use super::{Actor, Hold, is_default};
use crate::file_call::FileCall;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    /// For an instruction it is only for people, since the build id decides which library is meant.
    /// In the path of a `call`, a `*` stands for a word that differs from run to run.
    pub file: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub build_id: String,
    /// The instruction's address in the file, as `objdump -d` shows it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offset: u64,
    pub call: Option<FileCall>,
    pub anchor: Option<Anchor>,
    pub line: Option<Line>,
}

/// What an instruction is, so that it can be found again in another build.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Anchor {
    /// `None` where the library has no name for these.
    pub function: Option<String>,
    pub line: Option<String>,
    /// The variable that it uses, with `*` if through that pointer, or the function that it calls.
    pub data: Option<String>,
    /// It stores or calls, and does not only load.
    pub changes: bool,
    /// It is the `nth` of `of` sites in the function that do the same, counted from 1.
    pub nth: usize,
    pub of: usize,
    /// A hash of the function's instructions, without the addresses in them.
    pub shape: String,
}

/// A point in a line of Python at which the interpreter may switch threads.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Line {
    /// Only for people, so that the line is found again after an edit above it.
    pub number: u32,
    pub function: String,
    pub text: String,
    /// Which of the steps that the function's lines with this text have, counted from 1.
    pub step: u32,
}

/// All of a place that decides whether a thread is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Address<'a> {
    /// By its offset and its library's build id.
    Instruction(u64, &'a str),
    Call(FileCall, &'a str),
    Line {
        file: &'a str,
        function: &'a str,
        text: &'a str,
        step: u32,
    },
}

impl<'a> Address<'a> {
    /// `None` if the fields are those of an instruction.
    pub(super) fn named(
        file: &'a str,
        call: Option<FileCall>,
        line: Option<&'a Line>,
    ) -> Option<Self> {
        let line = line.map(|line| Self::Line {
            file,
            function: &line.function,
            text: &line.text,
            step: line.step,
        });
        line.or(call.map(|call| Self::Call(call, file)))
    }
}

impl Place {
    pub fn address(&self) -> Address<'_> {
        let instruction = Address::Instruction(self.offset, &self.build_id);
        Address::named(&self.file, self.call, self.line.as_ref()).unwrap_or(instruction)
    }

    pub fn hold(self, thread: Actor, occurrence: u32) -> Hold {
        Hold {
            thread,
            file: self.file,
            build_id: self.build_id,
            offset: self.offset,
            call: self.call,
            occurrence,
            independent: false,
            split: false,
            then: Vec::new(),
            until: Vec::new(),
            anchor: self.anchor,
            line: self.line,
        }
    }
}
