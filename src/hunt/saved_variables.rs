//! Which of the inherited variables a replay file must carry.

use std::collections::BTreeSet;
use std::path::Path;

use itertools::Itertools;

use crate::environment::matters;
use crate::scenario::{Scenario, Subject, locate};

/// GPU stacks and interpreters also walk the environment, where nobody sees what they look for.
const PREFIXES: [&str; 16] = [
    "ROCPROF", "ROCR_", "ROCM_", "HSA_", "HIP_", "AMD_", "GPU_", "RCCL_", "CUDA_", "CUPTI_",
    "NVTX_", "NCCL_", "TORCH_", "PYTORCH_", "OMP_", "PYTHON",
];

/// These tell of the user's session, and whoever replays the file has their own.
const PERSONAL: [&str; 14] = [
    "HOME", "USER", "LOGNAME", "HOSTNAME", "PWD", "OLDPWD", "SHELL", "SHLVL", "TERM", "TMPDIR",
    "DISPLAY", "COLUMNS", "LINES", "_",
];
const PERSONAL_PREFIXES: [&str; 3] = ["XDG_", "SSH_", "REGTEST_"];

const LONGEST_SCRIPT: u64 = 1 << 20;

/// The inherited variables that a replay file would lack.
pub fn unsaved_variables(scenario: &Scenario, looked_up: &BTreeSet<String>) -> Vec<String> {
    let (saved, withheld) = with_needed_variables(scenario, looked_up);
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(|name| {
            !is_personal(name) && !saved.env.contains_key(name) && !withheld.contains(name)
        })
        .collect()
}

fn is_personal(name: &str) -> bool {
    PERSONAL.contains(&name)
        || PERSONAL_PREFIXES
            .iter()
            .any(|start| name.starts_with(start))
}

/// Whether a word of the command, which is saved as it is, gives away a secret.
pub fn has_secret_word(scenario: &Scenario) -> bool {
    let texts = scenario.command.iter().chain(scenario.shell_commands());
    let mut words = texts.flat_map(|text| text.split_whitespace());
    words.any(|word| {
        let (name, value) = word.split_once('=').unwrap_or(("", word));
        !value.starts_with('$') && is_secret(&name.replace('-', "_"), value)
    })
}

/// The scenario as it is to be saved, and the names of the secrets that it lacks. `looked_up` are
/// the variables that a trial was seen to read.
pub fn with_needed_variables(
    scenario: &Scenario,
    looked_up: &BTreeSet<String>,
) -> (Scenario, Vec<String>) {
    let mentioned = words_of_command(scenario);
    let is_command = scenario.subject() != Subject::CallTest;
    let is_needed = |name: &str| {
        matters(name)
            || is_command && name == "PATH"
            || PREFIXES.iter().any(|start| name.starts_with(start))
            || !is_personal(name) && (looked_up.contains(name) || mentioned.contains(name))
    };
    let mut saved = scenario.clone();
    for (name, value) in std::env::vars_os() {
        if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
            && is_needed(name)
        {
            let value = if matters(name) {
                value.split(':').map(absolute).join(":")
            } else {
                value.to_owned()
            };
            saved.env.entry(name.into()).or_insert(value);
        }
    }
    let secrets = saved
        .env
        .extract_if(.., |name, value| is_secret(name, value));
    let withheld = secrets.map(|(name, _)| name).collect();
    (saved, withheld)
}

fn absolute(entry: &str) -> String {
    let is_file = entry.contains('/') && Path::new(entry).exists();
    match locate(entry, Path::new(".")) {
        Ok(path) if is_file => path,
        _ => entry.to_owned(),
    }
}

/// A shell or Python reads its variables without `getenv`, so its scripts are searched for names.
fn words_of_command(scenario: &Scenario) -> BTreeSet<String> {
    let folder = Path::new(scenario.directory.as_deref().unwrap_or("."));
    let mut texts = Vec::new();
    for text in scenario.command.iter().chain(scenario.shell_commands()) {
        texts.push(text.clone());
        for word in std::iter::once(text.as_str()).chain(text.split_whitespace()) {
            let path = folder.join(word);
            let file = path.metadata();
            if file.is_ok_and(|file| file.is_file() && file.len() <= LONGEST_SCRIPT) {
                texts.extend(std::fs::read_to_string(path));
            }
        }
    }
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let words = texts.iter().flat_map(|text| text.split(is_separator));
    words.map(String::from).collect()
}

fn is_secret(name: &str, value: &str) -> bool {
    const ANYWHERE: [&str; 10] = [
        "TOKEN",
        "SECRET",
        "PASSW",
        "PASSPHRASE",
        "CREDENTIAL",
        "COOKIE",
        "APIKEY",
        "PRIVATE",
        "WEBHOOK",
        "CONNECTION_STRING",
    ];
    const WHOLE_WORDS: [&str; 9] = [
        "KEY",
        "KEYS",
        "AUTH",
        "AUTHORIZATION",
        "PASS",
        "PWD",
        "PAT",
        "JWT",
        "DSN",
    ];
    const IN_A_VALUE: [&str; 8] = [
        "PRIVATE KEY",
        "PASSWORD=",
        "PWD=",
        "TOKEN=",
        "SECRET=",
        "KEY=",
        "SIG=",
        "BEARER ",
    ];
    // A language model's tokens are no secret.
    let name = name
        .to_uppercase()
        .replace("TOKENIZER", "")
        .replace("_TOKENS", "");
    let has_login = value.split_once("://").is_some_and(|(_, rest)| {
        let host = rest.split('/').next().unwrap_or_default();
        host.contains('@')
    });
    has_login
        || IN_A_VALUE
            .iter()
            .any(|part| value.to_uppercase().contains(part))
        || ANYWHERE.iter().any(|part| name.contains(part))
        || name.split('_').any(|word| WHOLE_WORDS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_told_by_its_name_or_by_a_login_in_its_value() {
        for name in [
            "HF_TOKEN",
            "aws_secret_access_key",
            "CUDA_API_KEY",
            "PGPASSWORD",
        ] {
            assert!(is_secret(name, "x"), "{name}");
        }
        assert!(is_secret("CONN", "host=db password=x"));
        assert!(!is_secret("MAX_TOKENS", "2"));
        assert!(is_secret("INDEX", "https://me:pw@example.org/simple"));
        for name in [
            "HSA_MODEL_LIB",
            "TOKENIZERS_PARALLELISM",
            "KEYBOARD",
            "BYPASS",
        ] {
            assert!(!is_secret(name, "https://example.org/a@b"), "{name}");
        }
    }
}
