//! Races between processes and ranks, and in Python.

mod files;
mod gil;
mod lines;
mod merge;
mod ranks;

use serde_json::{Value, json};

use crate::support::*;

const HUNT: &str = "hunt --strategy hold --time 3min";
const PYTHON: &str = "/usr/bin/python3";

fn fixture(name: &str) -> String {
    format!("{ROOT}/tests/fixtures/jobs/{name}")
}

/// What keeps a search from being complete.
fn gaps(report: &Value) -> Value {
    column(&report["coverage"]["unsettled"], "what")
}
