//! The thread that copies the ranks' streams to one destination. Only it blocks when the reader is slow.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::events::wait_for_io;
use super::lines::{LAUNCHER_INDEX, LineMerger};

const READ_BYTES: usize = 64 << 10;
/// How long the launcher's own messages may delay its exit when standard error is full.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(2);

/// What the relays tell the control thread.
#[derive(Default)]
pub struct Progress {
    /// Set by each write. The control thread resets it to detect a stalled reader.
    pub has_written: AtomicBool,
    pub has_failed: AtomicBool,
}

pub struct Relay {
    pub destination: Arc<File>,
    pub merger: LineMerger,
    progress: Arc<Progress>,
}

impl Relay {
    /// `control_pipe` carries the launcher's messages. At its end of file, the relay finishes.
    pub fn new(destination: File, control_pipe: File, progress: Arc<Progress>) -> io::Result<Self> {
        let mut merger = LineMerger::new(&destination)?;
        merger.add_source(control_pipe.into(), String::new());
        Ok(Self { destination: destination.into(), merger, progress })
    }

    /// Copies until told to finish or a write fails. The streams then close, so the ranks' writes fail too.
    /// Returns the write's error, unless the reader has only closed its pipe.
    pub fn run(mut self) -> Option<io::Error> {
        let cause = self.copy_streams().err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe)?;
        self.progress.has_failed.store(true, Relaxed);
        Some(cause)
    }

    fn copy_streams(&mut self) -> io::Result<()> {
        let mut buffer = vec![0; READ_BYTES];
        while self.merger.sources[LAUNCHER_INDEX].stream.is_some() {
            let streams = self.merger.sources.iter().filter_map(|source| source.stream.as_ref());
            let destination = (!self.merger.merged.is_empty()).then(|| self.destination.as_fd());
            let readiness = wait_for_io(streams.map(AsFd::as_fd), destination, self.merger.get_deadline());
            let open_sources = self.merger.sources.iter_mut().filter(|source| source.stream.is_some());
            for (source, _) in open_sources.zip(readiness).filter(|&(_, is_ready)| is_ready) {
                source.read_stream(&mut buffer);
            }
            self.merger.merge_lines();
            self.write_merged(Duration::ZERO)?;
        }
        // End of file may never come: a rank can pass its stream to a process outside the job.
        for index in 0..self.merger.sources.len() {
            while self.merger.sources[index].read_stream(&mut buffer) {
                self.merger.merge_lines();
                self.write_merged(Duration::ZERO)?;
            }
        }
        self.merger.merge_remainder();
        self.write_merged(MESSAGE_TIMEOUT)
    }

    /// Writes the merged output. The launcher's messages alone wait for at most `message_timeout`.
    fn write_merged(&mut self, message_timeout: Duration) -> io::Result<()> {
        let has_rank_output = std::mem::take(&mut self.merger.has_rank_output);
        let is_writable = || self.wait_until_writable(Some(Instant::now() + message_timeout));
        if self.merger.merged.is_empty() || !(has_rank_output || is_writable()) {
            return Ok(());
        }
        let result = self.write_lines(&self.merger.merged);
        self.merger.merged.clear();
        if has_rank_output { result } else { Ok(()) }
    }

    fn write_lines(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            // Up to `PIPE_BUF` bytes are atomic, so lines stay whole beside other writers of a pipe.
            let chunk = &bytes[..bytes.len().min(libc::PIPE_BUF)];
            let length = chunk.iter().rposition(|&byte| byte == b'\n').map_or(chunk.len(), |index| index + 1);
            match (&*self.destination).write(&chunk[..length]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.progress.has_written.store(true, Relaxed);
                    bytes = &bytes[written..];
                }
                Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    self.wait_until_writable(None);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    fn wait_until_writable(&self, deadline: Option<Instant>) -> bool {
        wait_for_io([], Some(self.destination.as_fd()), deadline)[0]
    }
}
