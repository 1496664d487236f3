//! Keeps the start and the end of what a child prints, however much that is, and any sanitizer's report.

use std::io::{PipeReader, PipeWriter, Read};

use anyhow::Result;
use memchr::{memmem, memrchr};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

const KEPT: usize = 4096;
const LONGEST_REPORT: usize = 1 << 20;
/// So that a flood cannot keep the supervisor from its other work.
const MOST_AT_ONCE: usize = 1 << 20;
/// In the first line of a report of ASan, LSan, TSan or UBSan.
const REPORT_MARKS: [&str; 2] = ["Sanitizer: ", ": runtime error: "];

#[derive(Debug, Clone, Default)]
pub struct Output {
    /// The loader's complaints come first.
    head: Vec<u8>,
    tail: Vec<u8>,
    /// Everything from the start of a sanitizer's first report.
    report: Vec<u8>,
    bytes: u64,
    /// Everything from the start, up to a limit, if that was asked for.
    whole: Option<Vec<u8>>,
}

impl Output {
    fn push(&mut self, new: &[u8]) {
        self.bytes += new.len() as u64;
        self.head
            .extend(&new[..new.len().min(KEPT - self.head.len())]);
        self.tail.extend(new);
        if let Some(whole) = &mut self.whole {
            whole.extend(&new[..new.len().min(LONGEST_REPORT - whole.len())]);
        }
        if self.report.is_empty() {
            let marks = REPORT_MARKS.map(|mark| memmem::find(&self.tail, mark.as_bytes()));
            if let Some(mark) = marks.into_iter().flatten().min() {
                let line = memrchr(b'\n', &self.tail[..mark]).map_or(0, |end| end + 1);
                self.report.extend(&self.tail[line..]);
            }
        } else if self.report.len() < LONGEST_REPORT {
            self.report.extend(new);
        }
        self.tail.drain(..self.tail.len().saturating_sub(KEPT));
    }

    /// What a finding shows: a sanitizer's report in full, or else the last few lines.
    pub fn excerpt(&self) -> Vec<String> {
        const LINES: usize = 6;
        const COLUMNS: usize = 300;
        if !self.report.is_empty() {
            let report = String::from_utf8_lossy(&self.report);
            return report.lines().map(str::to_owned).collect();
        }
        let text = String::from_utf8_lossy(&self.tail);
        let lines: Vec<&str> = text
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        lines[lines.len().saturating_sub(LINES)..]
            .iter()
            .map(|line| line.chars().take(COLUMNS).collect())
            .collect()
    }

    /// All the lines that were kept, and a last one that says so if there were more.
    pub fn whole(&self) -> Option<Vec<String>> {
        let whole = self.whole.as_ref()?;
        let text = String::from_utf8_lossy(whole);
        let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
        if let more @ 1.. = self.bytes - whole.len() as u64 {
            lines.push(format!("(and {more} more bytes)"));
        }
        Some(lines)
    }

    /// The last line of a sanitizer's first report, without its label.
    pub fn sanitizer_summary(&self) -> Option<String> {
        let report = String::from_utf8_lossy(&self.report);
        let mut summaries = report
            .lines()
            .skip(1)
            .filter_map(|line| line.strip_prefix("SUMMARY: "));
        summaries
            .find(|line| line.contains(REPORT_MARKS[0]))
            .map(str::to_owned)
    }

    /// The first line kept that contains one of `phrases`.
    pub fn line_with(&self, phrases: &[&str]) -> Option<String> {
        let text = [&self.head, &self.tail].map(|bytes| String::from_utf8_lossy(bytes));
        let mut lines = text.iter().flat_map(|part| part.lines());
        let found = lines.find(|line| phrases.iter().any(|phrase| line.contains(phrase)));
        found.map(str::to_owned)
    }
}

pub struct Capture {
    pipe: PipeReader,
    buffer: Vec<u8>,
    output: Output,
}

impl Capture {
    pub fn new(keeps_whole: bool) -> Result<(Self, PipeWriter)> {
        let (pipe, writer) = std::io::pipe()?;
        // Never waiting for the end of the pipe means that a grandchild cannot stall us by holding it.
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // A larger pipe only lets a talkative library run faster.
        let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(MOST_AT_ONCE as i32));
        let capture = Self {
            pipe,
            buffer: vec![0; 64 << 10],
            output: Output {
                whole: keeps_whole.then(Vec::new),
                ..Output::default()
            },
        };
        Ok((capture, writer))
    }

    pub fn drain(&mut self) {
        for _ in 0..MOST_AT_ONCE / self.buffer.len() {
            let Ok(count @ 1..) = self.pipe.read(&mut self.buffer) else {
                return;
            };
            self.output.push(&self.buffer[..count]);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.output.bytes
    }

    /// What was printed since the last call.
    pub fn take(&mut self) -> Output {
        self.drain();
        std::mem::take(&mut self.output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sanitizers_report_is_kept_whole_and_other_output_is_not() {
        let mut output = Output::default();
        let noise = "noise\n".repeat(2000);
        output.push(noise.as_bytes());
        assert_eq!(output.excerpt(), ["noise"; 6]);
        output.push(b"==1==ERROR: AddressSani");
        output.push(b"tizer: heap-use-after-free\n");
        output.push(noise.as_bytes());
        let excerpt = output.excerpt();
        assert_eq!(
            excerpt[0],
            "==1==ERROR: AddressSanitizer: heap-use-after-free"
        );
        assert_eq!(excerpt.len(), 2001);
    }
}
