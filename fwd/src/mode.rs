//! How a library is opened.

use std::ffi::c_int;
use std::fmt;
use std::str::FromStr;

/// Who can see the symbols of a library once it is open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Local,
    Global,
    /// Only take a library that is in the process already.
    NoLoad,
}

/// The flags of `dlopen`, written `local`, `global,now` and so on. The default is local and lazy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct OpenMode {
    pub scope: Scope,
    pub now: bool,
}

impl OpenMode {
    /// The variable through which rocprofiler-register's test suite chooses a mode.
    pub const TEST_VARIABLE: &str = "ROCP_REG_TEST_OPEN_MODE";

    pub const fn lazy(scope: Scope) -> Self {
        Self { scope, now: false }
    }

    /// Reads a value of [`Self::TEST_VARIABLE`] as that suite does: by substring, never failing.
    pub fn from_test_variable(value: &str) -> Self {
        let scope = if value.contains("RTLD_GLOBAL") {
            Scope::Global
        } else if value.contains("RTLD_NOLOAD") {
            Scope::NoLoad
        } else {
            Scope::Local
        };
        Self {
            scope,
            now: value.contains("RTLD_NOW"),
        }
    }

    pub(crate) fn flags(self) -> c_int {
        let scope = match self.scope {
            Scope::Local => libc::RTLD_LOCAL,
            Scope::Global => libc::RTLD_GLOBAL,
            Scope::NoLoad => libc::RTLD_NOLOAD,
        };
        let binding = if self.now {
            libc::RTLD_NOW
        } else {
            libc::RTLD_LAZY
        };
        scope | binding
    }
}

impl FromStr for OpenMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = || {
            format!(
                "`{text}` is no open mode; write local or global, then optionally ,now or ,lazy"
            )
        };
        let (scope, binding) = text.split_once(',').unwrap_or((text, "lazy"));
        let scope = match scope.trim() {
            "local" => Scope::Local,
            "global" => Scope::Global,
            "noload" => Scope::NoLoad,
            _ => return Err(unknown()),
        };
        match binding.trim() {
            "now" => Ok(Self { scope, now: true }),
            "lazy" => Ok(Self::lazy(scope)),
            _ => Err(unknown()),
        }
    }
}

impl fmt::Display for OpenMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scope = match self.scope {
            Scope::Local => "local",
            Scope::Global => "global",
            Scope::NoLoad => "noload",
        };
        write!(f, "{scope},{}", if self.now { "now" } else { "lazy" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_test_variable_is_matched_by_substring() {
        let read = |value| OpenMode::from_test_variable(value).to_string();
        assert_eq!(read("RTLD_NOW | RTLD_GLOBAL"), "global,now");
        assert_eq!(read("RTLD_NOLOAD"), "noload,lazy");
        assert_eq!(read("nonsense"), "local,lazy");
    }

    #[test]
    fn modes_parse_or_say_how_to_write_them() {
        assert_eq!(
            "global, now".parse(),
            Ok(OpenMode {
                scope: Scope::Global,
                now: true
            })
        );
        assert!(
            "local,soon"
                .parse::<OpenMode>()
                .unwrap_err()
                .contains("local or global")
        );
    }
}
