//! One call: its function, its arguments and the results that are right.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::is_default;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub library: String,
    pub call: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Argument>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub returns: Returns,
    /// Defaults to 0, to `nonzero` for a pointer, and to anything for a range, which is judged by
    /// its balance.
    pub expect: Option<Expect>,
    /// Results that mean "no GPU": clean from every thread, a fault beside an expected result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub no_device: Vec<i32>,
    pub range: Option<Range>,
}

impl Step {
    pub fn expected(&self) -> &Expect {
        static ZERO: Expect = Expect::One(0);
        static ANY: Expect = Expect::Rule(Rule::Any);
        static NONZERO: Expect = Expect::Rule(Rule::Nonzero);
        match &self.expect {
            Some(expect) => expect,
            None if self.range.is_some() => &ANY,
            None if self.returns == Returns::Pointer => &NONZERO,
            None => &ZERO,
        }
    }

    /// Whether one result is right, as far as can be told without the others.
    pub fn allows(&self, result: i64) -> bool {
        match self.expected() {
            Expect::Rule(Rule::Any | Rule::Serial) => true,
            // Threads that all get no object would agree too.
            Expect::Rule(Rule::Same) => self.returns != Returns::Pointer || result != 0,
            Expect::Rule(Rule::Nonzero) => result != 0,
            expect => {
                let mut values = expect.values().into_iter().flatten();
                values.any(|&value| self.returns.narrow(value) == result)
            }
        }
    }

    pub fn means_no_device(&self, result: i64) -> bool {
        self.no_device.iter().any(|&code| i64::from(code) == result)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(
    expecting = r#"an argument is an integer, a string, { buffer = BYTES }, { thread = "name" } or { thread = "index" }"#
)]
pub enum Argument {
    Integer(i64),
    Text(String),
    /// A pointer to this many zeroed bytes, which belong to the one call.
    Buffer {
        buffer: usize,
    },
    Thread {
        thread: ThreadFact,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ThreadFact {
    Name,
    Index,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Returns {
    #[default]
    Int,
    Int64,
    Pointer,
    Void,
}

impl Returns {
    /// The part of a register that such a function has set.
    pub fn narrow(self, register: i64) -> i64 {
        match self {
            Returns::Int | Returns::Void => (register as i32).into(),
            Returns::Int64 | Returns::Pointer => register,
        }
    }

    pub fn show(self, result: i64) -> String {
        match self {
            Returns::Pointer => format!("{result:#x}"),
            _ => result.to_string(),
        }
    }
}

/// A pop must return the depth that its push returned.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Range {
    Push,
    Pop,
}

/// Wider than an `int`, so that a status may be written signed or unsigned.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = r#"`expect` is an integer, a list of integers, "any", "nonzero", "same" or "serial""#
)]
pub enum Expect {
    One(i64),
    AnyOf(Vec<i64>),
    Rule(Rule),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    Any,
    Nonzero,
    /// Every thread gets the same.
    Same,
    /// Of a check: what it gives when the same threads run one after another.
    Serial,
}

impl Expect {
    /// The results that are right, or `None` if a rule decides.
    pub fn values(&self) -> Option<&[i64]> {
        match self {
            Expect::One(value) => Some(std::slice::from_ref(value)),
            Expect::AnyOf(values) => Some(values),
            Expect::Rule(_) => None,
        }
    }
}

impl fmt::Display for Expect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Expect::One(value) => write!(f, "{value}"),
            Expect::AnyOf(values) => write!(f, "{}", values.iter().format(" or ")),
            Expect::Rule(rule) => rule.serialize(f),
        }
    }
}
