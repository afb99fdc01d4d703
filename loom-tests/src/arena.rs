//! The job's memory: real bytes, and a loom atomic and a shadow cell for each word in use.
//!
//! Payload accesses go to the shadow, where loom reports any two that are not ordered. A flag
//! access counts as a read of its shadow, and the store that turns payload into a flag as a write.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use shmcoll::raw::Span;

pub const WORD: usize = 8;

pub struct Word {
    pub atomic: AtomicU64,
    /// The value of the newest store.
    pub latest: Cell<u64>,
    /// Whether there has been a store at all.
    pub is_stored: Cell<bool>,
    shadow: UnsafeCell<()>,
    is_payload: Cell<bool>,
}

impl Word {
    pub fn record_store(&self, value: u64) {
        self.latest.set(value);
        self.is_stored.set(true);
    }
}

pub struct Arena {
    contents: Box<[Cell<u64>]>,
    /// Created before the ranks start, since loom counts creating an object as a write to it.
    words: Box<[Word]>,
    /// By offset: one more than the index into `words`, or 0 before the first use.
    assigned: Box<[Cell<u16>]>,
    used: Cell<usize>,
    /// The offset and the last known value of each word of a caller's buffer.
    watched: RefCell<Vec<(usize, u64)>>,
}

impl Arena {
    /// `bytes` of zeros, of which at most `words` words will be used.
    pub fn new(bytes: usize, words: usize) -> Self {
        let word = |_| Word {
            atomic: AtomicU64::new(0),
            latest: Cell::new(0),
            is_stored: Cell::new(false),
            shadow: UnsafeCell::new(()),
            is_payload: Cell::new(false),
        };
        Self {
            contents: vec![Cell::new(0); bytes / WORD].into(),
            words: (0..words).map(word).collect(),
            assigned: vec![Cell::new(0); bytes / WORD].into(),
            used: Cell::new(0),
            watched: RefCell::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.contents.len() * WORD
    }

    pub fn words_used(&self) -> usize {
        self.used.get()
    }

    pub fn word(&self, at: usize) -> &Word {
        let index = &self.assigned[at / WORD];
        if index.get() == 0 {
            assert!(self.used.get() < self.words.len(), "the model needs more spare words");
            self.used.set(self.used.get() + 1);
            index.set(self.used.get() as u16);
        }
        &self.words[usize::from(index.get()) - 1]
    }

    /// The flag at `at`, for a load or a read-modify-write.
    pub fn flag(&self, at: usize) -> &Word {
        let word = self.word(at);
        assert!(at.is_multiple_of(WORD), "the flag at {at} is not aligned");
        assert!(!word.is_payload.get(), "the flag at {at} holds payload, or has been freed");
        word.shadow.with(|_| ());
        word
    }

    /// The flag at `at`, for a store.
    pub fn flag_to_overwrite(&self, at: usize) -> &Word {
        if self.word(at).is_payload.replace(false) {
            self.word(at).shadow.with_mut(|_| ());
        }
        self.flag(at)
    }

    pub fn record_read(&self, at: usize, len: usize) {
        for at in words_of(at, len) {
            assert!(
                self.word(at).is_payload.get(),
                "the payload at {at} was never written, or is a flag now"
            );
            self.word(at).shadow.with(|_| ());
        }
    }

    pub fn record_write(&self, at: usize, len: usize) {
        for word in words_of(at, len).map(|at| self.word(at)) {
            word.is_payload.set(true);
            word.shadow.with_mut(|_| ());
        }
    }

    /// Records a write to the whole block, since its next owner may write any of it.
    pub fn record_free(&self, block: Range<usize>) {
        let used = block.step_by(WORD).filter(|at| self.assigned[at / WORD].get() != 0);
        used.for_each(|at| self.record_write(at, WORD));
    }

    /// Registers a caller's buffer with [`Self::record_changes`].
    pub fn watch(&self, at: usize, len: usize) {
        self.watched.borrow_mut().extend(words_of(at, len).map(|at| (at, self.content(at).get())));
    }

    /// A rank writes to its caller's buffers without going through `Memory`. Loom switches threads only
    /// inside its own calls, so whatever changed since the last one was written by this thread.
    pub fn record_changes(&self) {
        for (at, known) in self.watched.borrow_mut().iter_mut() {
            if std::mem::replace(known, self.content(*at).get()) != *known {
                self.record_write(*at, WORD);
            }
        }
    }

    pub fn content(&self, at: usize) -> &Cell<u64> {
        &self.contents[at / WORD]
    }

    pub fn span(&self, at: usize, len: usize) -> Span {
        assert!(at + len <= self.len(), "{len} bytes at {at} are outside the arena");
        // SAFETY: in bounds, in cells, and kept alive by every rank for as long as it runs. All
        // loom threads share one thread of the system.
        unsafe { Span::new(self.contents.as_ptr().cast::<u8>().cast_mut().add(at), len) }
    }

    pub fn offset_of(&self, address: usize) -> usize {
        address.wrapping_sub(self.contents.as_ptr().addr())
    }
}

fn words_of(at: usize, len: usize) -> impl Iterator<Item = usize> {
    assert!(len == 0 || (at | len).is_multiple_of(WORD), "models move whole words, not {len} bytes at {at}");
    (at..at + len).step_by(WORD)
}
