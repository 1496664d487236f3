//! Has Python load `regtest_lines.py`, and reads the messages in which that says what each thread does.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::scenario::{Address, Line, Place, Turns};
use crate::supervise::folder::TrialFolder;
use crate::supervise::record::{Deed, Recording};

/// No file can have such a path, so the call that carries a message changes nothing.
const PREFIX: &str = "/dev/null/regtest\n";
/// A recording has this many of a thread's visits to each point.
pub const MOST_VISITS_TO_A_LINE: u32 = 4;
pub const PYTHON_MODULE: &str = "regtest_lines.py";
const MODULES: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    (PYTHON_MODULE, include_str!("regtest_lines.py")),
];

pub enum Message {
    /// The interpreter could switch threads here. The thread has let the GIL go.
    Point(Place),
    Access {
        deed: Deed,
        variable: String,
        place: Place,
    },
    /// It has waited for the end of the thread with this handle.
    Joined(u64),
    /// The thread is followed from now on.
    Followed,
    /// The program has put a trace function of its own in place.
    Replaced,
    /// The rest of the function in this file goes unseen, since it runs for too long.
    TooBusy(String),
    /// It has entered code of an installed package, which is not followed in this trial.
    InPackage,
}

impl Message {
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.strip_prefix(PREFIX)?.split('\n');
        let kind = fields.next()?;
        let deed = match kind {
            "point" => return Some(Self::Point(place(fields)?)),
            "joined" => return Some(Self::Joined(fields.next()?.parse().ok()?)),
            "followed" => return Some(Self::Followed),
            "replaced" => return Some(Self::Replaced),
            "busy" => return Some(Self::TooBusy(fields.next()?.into())),
            "package" => return Some(Self::InPackage),
            "read" => Deed::Read,
            "write" => Deed::Write,
            _ => return None,
        };
        Some(Self::Access {
            deed,
            variable: fields.next()?.into(),
            place: place(fields)?,
        })
    }
}

fn place<'a>(fields: impl Iterator<Item = &'a str>) -> Option<Place> {
    let (file, number, function, step, text) = fields.collect_tuple()?;
    Some(Place {
        file: file.into(),
        line: Some(Line {
            number: number.parse().ok()?,
            function: function.into(),
            text: text.into(),
            step: step.parse().ok()?,
        }),
        ..Place::default()
    })
}

/// A folder with the modules.
pub struct PythonHooks(TrialFolder);

impl PythonHooks {
    pub fn new() -> Result<Self> {
        let folder = TrialFolder::new()?;
        for (name, source) in MODULES {
            std::fs::write(folder.path().join(name), source)
                .context("cannot write the module that follows Python; set TMPDIR")?;
        }
        Ok(Self(folder))
    }

    /// To be set on top of the trial's. `search_path` is the `PYTHONPATH` that it would have had.
    pub fn variables(
        &self,
        turns: &Turns,
        recording: Option<&Recording>,
        search_path: Option<String>,
    ) -> BTreeMap<String, String> {
        let mode = match recording {
            Some(recording) if recording.scope.has_packages => "record-packages",
            Some(_) => "record",
            None => "hold",
        };
        let visits = recording.map_or(0, |_| MOST_VISITS_TO_A_LINE);
        let watched = turns.addresses().filter_map(|address| match address {
            Address::Line { file, text, .. } => Some(format!("\n{file}\n{text}")),
            _ => None,
        });
        let folder = self.0.path().display().to_string();
        BTreeMap::from([
            (
                "PYTHONPATH".into(),
                [folder].into_iter().chain(search_path).join(":"),
            ),
            (
                "REGTEST_PYTHON".into(),
                format!("{mode}\n{visits}{}", watched.unique().format("")),
            ),
        ])
    }
}
