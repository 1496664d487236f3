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
    /// Defaults to 0, or to anything for a range, which is judged by its balance.
    pub expect: Option<Expect>,
    /// Results that mean "no GPU": clean from every thread, a fault beside an expected result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub no_device: Vec<i32>,
    pub range: Option<Range>,
}

impl Step {
    pub fn expected(&self) -> &Expect {
        static ZERO: Expect = Expect::One(0);
        static ANY: Expect = Expect::Any(Any::Any);
        self.expect
            .as_ref()
            .unwrap_or(if self.range.is_some() { &ANY } else { &ZERO })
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
    Void,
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
    expecting = r#"`expect` is an integer, a list of integers or "any""#
)]
pub enum Expect {
    One(i64),
    AnyOf(Vec<i64>),
    Any(Any),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Any {
    Any,
}

impl Expect {
    pub const ANY: Self = Self::Any(Any::Any);

    /// The results that are right, or `None` if all are.
    pub fn values(&self) -> Option<&[i64]> {
        match self {
            Expect::One(value) => Some(std::slice::from_ref(value)),
            Expect::AnyOf(values) => Some(values),
            Expect::Any(_) => None,
        }
    }

    pub fn allows(&self, result: i32) -> bool {
        self.values()
            .is_none_or(|values| values.iter().any(|&value| value as i32 == result))
    }
}

impl fmt::Display for Expect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.values() {
            Some(values) => write!(f, "{}", values.iter().format(" or ")),
            None => write!(f, "any"),
        }
    }
}
