//! Keeps the start and the end of what a child prints, however much that is.

use std::io::{PipeReader, PipeWriter, Read};

use anyhow::Result;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

const KEPT: usize = 4096;
/// So that a flood cannot keep the supervisor from its other work.
const MOST_AT_ONCE: usize = 1 << 20;

#[derive(Debug, Clone, Default)]
pub struct Output {
    /// The loader's complaints come first.
    head: Vec<u8>,
    tail: Vec<u8>,
    pub bytes: u64,
}

impl Output {
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.tail);
        let lines: Vec<&str> = text
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        lines[lines.len().saturating_sub(count)..]
            .iter()
            .map(|line| line.chars().take(300).collect())
            .collect()
    }

    /// The first line kept that contains one of `phrases`.
    pub fn line_with(&self, phrases: &[&str]) -> Option<String> {
        let text = [&self.head, &self.tail]
            .map(|bytes| String::from_utf8_lossy(bytes))
            .join("\n");
        text.lines()
            .find(|line| phrases.iter().any(|phrase| line.contains(phrase)))
            .map(str::to_owned)
    }
}

pub struct Capture {
    pipe: PipeReader,
    buffer: Vec<u8>,
    pub output: Output,
}

impl Capture {
    pub fn new() -> Result<(Self, PipeWriter)> {
        let (pipe, writer) = std::io::pipe()?;
        // Never waiting for the end of the pipe means that a grandchild cannot stall us by holding it.
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // A larger pipe only lets a talkative library run faster.
        let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(MOST_AT_ONCE as i32));
        Ok((
            Self {
                pipe,
                buffer: vec![0; 64 << 10],
                output: Output::default(),
            },
            writer,
        ))
    }

    pub fn drain(&mut self) {
        for _ in 0..MOST_AT_ONCE / self.buffer.len() {
            let Ok(count @ 1..) = self.pipe.read(&mut self.buffer) else {
                return;
            };
            let (output, new) = (&mut self.output, &self.buffer[..count]);
            output
                .head
                .extend(&new[..count.min(KEPT - output.head.len())]);
            output.tail.extend(&new[count.saturating_sub(KEPT)..]);
            output.tail.drain(..output.tail.len().saturating_sub(KEPT));
            output.bytes += count as u64;
        }
    }

    /// What was printed since the last call.
    pub fn take(&mut self) -> Output {
        self.drain();
        std::mem::take(&mut self.output)
    }
}
