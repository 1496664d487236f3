use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const REGTEST: &str = env!("CARGO_BIN_EXE_regtest");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// The target for [`Bench::tracer`], and the flag that makes an unrelated change to it.
pub const TRACER: &str = "--call t.so:trace_event --check t.so:trace_count=serial";
pub const UNRELATED: &str = concat!(
    "-include ",
    env!("CARGO_MANIFEST_DIR"),
    "/tests/fixtures/unrelated.h"
);

/// A folder to run in, with the fixture libraries that a test builds there.
pub struct Bench(tempfile::TempDir);

impl Bench {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    /// A bench with `b.so`, the library of behaviours.
    pub fn with_behaviours() -> Self {
        let bench = Self::new();
        bench.library("b.so", "behaviours.c", "-g");
        bench
    }

    /// Builds the manual's tracer as `t.so`, in which two threads can each open a session.
    pub fn tracer(&self, flags: &str) {
        self.library("t.so", "../../examples/tracer.c", flags);
    }

    /// Makes a replay file like those whose holds are only addresses.
    pub fn drop_anchors(&self, file: &str) {
        let anchor = r"s/, anchor = {[^}]*}//g; /^anchor = /d";
        self.shell(&format!(
            "sed -i '{anchor}' '{file}' && ! grep anchor '{file}'"
        ))
        .exits(0);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn library(&self, name: &str, source: &str, flags: &str) -> String {
        self.program(name, source, &format!("-shared -fPIC {flags}"))
    }

    pub fn program(&self, name: &str, source: &str, flags: &str) -> String {
        let (output, source) = (
            self.path(name),
            Path::new(ROOT).join("tests/fixtures").join(source),
        );
        std::fs::create_dir_all(output.parent().unwrap()).unwrap();
        let mut compiler = self.command(if source.extension().unwrap() == "cpp" {
            "c++"
        } else {
            "cc"
        });
        compiler
            .args(["-O2", "-pthread", "-o"])
            .args([&output, &source])
            .args(shlex::split(flags).unwrap())
            .arg("-ldl");
        Run::of(&mut compiler).exits(0);
        output.display().to_string()
    }

    /// A command in the bench's folder, with `regtest` on its path and none of the user's profilers.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let path = format!(
            "{}:{}",
            Path::new(REGTEST).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        command
            .current_dir(self.0.path())
            .env_clear()
            .env("PATH", path)
            .envs(std::env::vars().filter(|(name, _)| name == "HOME"));
        command
    }

    /// `line` is split as a shell would, and may start with variables.
    pub fn regtest(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        let is_variable = |word: &&String| {
            word.starts_with(|c: char| c.is_ascii_uppercase()) && word.contains('=')
        };
        let variables: Vec<_> = words
            .iter()
            .take_while(is_variable)
            .map(|word| word.split_once('=').unwrap())
            .collect();
        let mut command = self.command(REGTEST);
        command.args(&words[variables.len()..]).envs(variables);
        command
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(&mut self.regtest(line))
    }

    pub fn shell(&self, script: &str) -> Run {
        Run::of(self.command("bash").args(["-c", script]))
    }

    /// Runs with `--json`, and checks the exit status.
    #[track_caller]
    pub fn json(&self, line: &str, status: i32) -> Value {
        let line = if line.contains(" -- ") {
            line.replacen(" -- ", " --json -- ", 1)
        } else {
            format!("{line} --json")
        };
        self.run(&line).exits(status).json()
    }

    /// The first finding of a run, which must be of this kind.
    #[track_caller]
    pub fn finding(&self, line: &str, kind: &str) -> Value {
        let report = self.json(line, 1);
        assert_eq!(
            (&report["verdict"], &report["findings"][0]["kind"]),
            (&"fault".into(), &kind.into()),
            "{report:#}"
        );
        report["findings"][0].clone()
    }

    #[track_caller]
    pub fn clean(&self, line: &str) -> Value {
        let report = self.json(line, 0);
        assert!(
            report["verdict"] == "clean" && report["findings"] == Value::Array(vec![]),
            "{report:#}"
        );
        report
    }

    /// A schedule that forces its fault misses about once in 1,000 on a busy machine, so this fails
    /// by chance about once in 5,000.
    #[track_caller]
    pub fn assert_replays(&self, finding: &Value) {
        let report = self.json(
            &format!("replay '{}' --trials 20", text(&finding["replay"])),
            1,
        );
        assert!(report["reproduced"].as_u64() >= Some(19), "{report:#}");
    }
}

#[derive(Debug)]
pub struct Run {
    /// The exit status, or minus the signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let status = output
            .status
            .code()
            .or(output.status.signal().map(|signal| -signal))
            .unwrap();
        Self {
            status,
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, phrase: &str) -> Self {
        assert_has(&self.stdout, phrase);
        self
    }

    #[track_caller]
    pub fn complains(self, phrase: &str) -> Self {
        assert_has(&self.stderr, phrase);
        self
    }

    /// Exit status 2, the cause on stderr, and no report.
    #[track_caller]
    pub fn refuses(self, cause: &str) {
        let run = self.exits(2).complains(cause);
        assert!(
            !run.stderr.contains("panicked") && !run.stdout.contains("clean"),
            "{run:?}"
        );
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

#[track_caller]
pub fn assert_has(haystack: &(impl ToString + ?Sized), phrase: &str) {
    let haystack = haystack.to_string();
    // A report may have wrapped its line anywhere in the phrase.
    let unwrapped = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        haystack.contains(phrase) || unwrapped(&haystack).contains(&unwrapped(phrase)),
        "{phrase:?} is not in:\n{haystack}"
    );
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is no string"))
}

/// The element of a report's list whose `key` is `name`.
#[track_caller]
pub fn entry<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|entry| entry[key] == name)
        .unwrap_or_else(|| panic!("no {name} in {list:#}"))
}

/// One key of each element of a list.
pub fn column(list: &Value, key: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|entry| entry[key].clone())
        .collect()
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < give_up, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The state letter of a process that has not ended.
pub fn process_state(pid: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?
        .1
        .chars()
        .next()
        .filter(|&state| state != 'Z')
}

pub fn package(path: &str) -> String {
    let path = format!("{ROOT}/target/packages/{path}");
    assert!(
        Path::new(&path).exists(),
        "{path} is missing; scripts/test installs it"
    );
    path
}
