//! Merging several byte streams into one, in whole lines.
//!
//! A partial line is held back, unless it may be a prompt or is too long. Once it is written, it is the
//! open line: the other sources wait for its end, for a bounded time and with bounded memory.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The source of the launcher's own messages. The ranks follow in order.
pub const LAUNCHER_INDEX: usize = 0;
const RANK_0_INDEX: usize = 1;

/// The most that is held back for one source.
const MAX_BUFFERED_BYTES: usize = 1 << 20;
/// How long a partial line waits for its end before it is shown as a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(100);
/// A longer write is taken for a full stdio buffer, which ends anywhere in a line.
const MAX_PROMPT_BYTES: usize = 2048;

#[derive(Default)]
pub struct Source {
    /// `None` after end of file.
    pub stream: Option<Arc<File>>,
    label: String,
    /// The longest read that may end in a prompt.
    max_prompt_bytes: usize,
    buffer: Vec<u8>,
    /// The length of the whole lines at the start of `buffer`.
    complete_length: usize,
    /// When the partial line is due to be shown as a prompt.
    prompt_deadline: Option<Instant>,
}

impl Source {
    /// Reads once through `scratch`, and returns whether there was data.
    pub fn read_stream(&mut self, scratch: &mut [u8]) -> bool {
        let Some(mut stream) = self.stream.as_deref() else { return false };
        let result = stream.read(scratch);
        match &result {
            &Ok(length @ 1..) => self.append(&scratch[..length]),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            // A pseudoterminal reports its end as `EIO`.
            Ok(0) | Err(_) => self.close(),
        }
        matches!(result, Ok(1..))
    }

    fn append(&mut self, bytes: &[u8]) {
        // The previous last byte may be a `\r` that only now is known to end a line.
        let start = self.buffer.len().saturating_sub(1);
        self.buffer.extend_from_slice(bytes);
        if let Some(end) = (start..self.buffer.len()).rfind(|&offset| is_line_end(&self.buffer, offset)) {
            self.complete_length = end + 1;
            self.prompt_deadline = None;
        }
        let may_be_prompt = bytes.len() <= self.max_prompt_bytes && self.complete_length < self.buffer.len();
        let deadline = self.prompt_deadline.unwrap_or_else(|| Instant::now() + PROMPT_DELAY);
        self.prompt_deadline = may_be_prompt.then_some(deadline);
    }

    /// An unterminated last line then waits for [`LineMerger::merge_remainder`].
    fn close(&mut self) {
        self.stream = None;
        self.prompt_deadline = None;
    }
}

#[derive(Clone, Copy)]
struct OpenLine {
    source_index: usize,
    /// When the other sources stop waiting for its end.
    deadline: Instant,
}

#[derive(Default)]
pub struct LineMerger {
    is_to_terminal: bool,
    is_to_file: bool,
    pub sources: Vec<Source>,
    open_line: Option<OpenLine>,
    /// Whether the last byte merged was `\r`.
    is_after_carriage_return: bool,
    /// The bytes to write. The caller removes them.
    pub merged: Vec<u8>,
    /// Whether a rank's bytes were added to `merged`. The caller resets it.
    pub has_rank_output: bool,
}

impl LineMerger {
    pub fn new(destination: &File) -> io::Result<Self> {
        let (is_to_terminal, is_to_file) = (destination.is_terminal(), destination.metadata()?.is_file());
        Ok(Self { is_to_terminal, is_to_file, ..Self::default() })
    }

    pub fn add_source(&mut self, stream: Arc<File>, label: String) {
        let max_prompt_bytes = match self.sources.len() {
            _ if self.is_to_terminal => usize::MAX,
            // The reader of any other stream may be answering the prompts of rank 0.
            RANK_0_INDEX if !self.is_to_file => MAX_PROMPT_BYTES,
            _ => 0,
        };
        self.sources.push(Source { stream: Some(stream), label, max_prompt_bytes, ..Source::default() });
    }

    /// When [`Self::merge_lines`] has more to do without new input.
    pub fn get_deadline(&self) -> Option<Instant> {
        let has_lines = self.sources.iter().any(|source| source.complete_length > 0);
        let prompt_deadlines = self.sources.iter().filter_map(|source| source.prompt_deadline);
        let deadline = prompt_deadlines.chain(has_lines.then(Instant::now)).min()?;
        self.get_hold_deadline().max(Some(deadline))
    }

    /// Until when the open line holds back the other sources.
    fn get_hold_deadline(&self) -> Option<Instant> {
        self.open_line
            .filter(|line| self.sources[line.source_index].stream.is_some())
            .map(|line| line.deadline)
    }

    /// Moves whatever may be written now to `merged`.
    pub fn merge_lines(&mut self) {
        let now = Instant::now();
        if let Some(OpenLine { source_index, .. }) = self.open_line {
            let Source { complete_length, ref buffer, .. } = self.sources[source_index];
            self.move_bytes(source_index, if complete_length > 0 { complete_length } else { buffer.len() });
        }
        let is_held = |merger: &Self| merger.get_hold_deadline().is_some_and(|deadline| now < deadline);
        // The launcher comes last, so that a rank's own error precedes the report of its exit.
        for index in (RANK_0_INDEX..self.sources.len()).chain([LAUNCHER_INDEX]) {
            if !is_held(self) || self.sources[index].buffer.len() >= MAX_BUFFERED_BYTES {
                self.move_bytes(index, self.sources[index].complete_length);
            }
        }
        for index in 0..self.sources.len() {
            let Source { prompt_deadline, ref buffer, .. } = self.sources[index];
            let is_prompt_due = prompt_deadline.is_some_and(|deadline| deadline <= now);
            if (is_prompt_due && !is_held(self)) || buffer.len() >= MAX_BUFFERED_BYTES {
                self.move_bytes(index, buffer.len());
            }
        }
    }

    /// Moves everything to `merged`, the unterminated lines last so that they split no other.
    pub fn merge_remainder(&mut self) {
        self.sources.iter_mut().for_each(Source::close);
        self.merge_lines();
        for index in 0..self.sources.len() {
            self.move_bytes(index, self.sources[index].buffer.len());
        }
    }

    /// Moves the first `length` bytes of a source, which include all its whole lines, to `merged`.
    fn move_bytes(&mut self, index: usize, length: usize) {
        if length == 0 {
            return;
        }
        let source = &mut self.sources[index];
        let continued_line = self.open_line.filter(|line| line.source_index == index);
        let interrupts_line = self.open_line.is_some() && continued_line.is_none();
        // Without labels, nothing is added to the ranks' bytes.
        if interrupts_line && (index == LAUNCHER_INDEX || !source.label.is_empty()) {
            self.merged.push(b'\n');
        }
        if source.label.is_empty() {
            self.merged.extend_from_slice(&source.buffer[..length]);
        } else {
            let mut is_line_start =
                continued_line.is_none() || (self.is_after_carriage_return && source.buffer[0] != b'\n');
            for offset in 0..length {
                if is_line_start {
                    self.merged.extend_from_slice(source.label.as_bytes());
                }
                self.merged.push(source.buffer[offset]);
                is_line_start = is_line_end(&source.buffer, offset);
            }
        }
        self.is_after_carriage_return = source.buffer[length - 1] == b'\r';
        self.has_rank_output |= index != LAUNCHER_INDEX;

        if length == source.buffer.len() {
            source.prompt_deadline = None;
        }
        let hold_time = Duration::from_secs(if self.is_to_terminal { 1 } else { 5 });
        self.open_line = (length > source.complete_length).then(|| {
            let same_line = continued_line.filter(|_| source.complete_length == 0);
            same_line.unwrap_or(OpenLine { source_index: index, deadline: Instant::now() + hold_time })
        });
        source.buffer.drain(..length);
        source.complete_length = 0;
    }
}

/// Whether the byte at `offset` ends a line. A `\r` does, as in a progress bar, unless it may start `\r\n`.
fn is_line_end(bytes: &[u8], offset: usize) -> bool {
    match bytes[offset] {
        b'\n' => true,
        b'\r' => bytes.get(offset + 1).is_some_and(|&next| next != b'\n'),
        _ => false,
    }
}
