//! Counts the cost of the ranks' accesses on a machine with coherent caches.
//!
//! Each rank has a clock and a critical path length, which a flag propagates from its writer to its
//! readers. Steps are simulated whole, so a flag may have been set at a time that its reader has not
//! reached. The reader then sees the value from before.

use std::collections::HashMap;
use std::ops::Range;

use shmcoll::Place;
use shmcoll::internals::PrivateWork;
use shmcoll::internals::layout::CACHE_LINE_BYTES;

use super::{Costs, Model};

/// The most ranks whose costs can be counted.
pub const MAX_SIMULATED_RANKS: usize = 256;
const PAGE_LINES: usize = 256;
/// The granularity in bytes at which payload arrival times are tracked.
const BLOCK_BYTES: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq)]
struct RankSet([u64; MAX_SIMULATED_RANKS / 64]);

impl RankSet {
    fn of(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut set = Self::default();
        ranks.into_iter().for_each(|rank| set.insert(rank));
        set
    }

    fn insert(&mut self, rank: usize) {
        self.0[rank / 64] |= 1 << (rank % 64);
    }

    fn contains(&self, rank: usize) -> bool {
        self.0[rank / 64] >> (rank % 64) & 1 == 1
    }

    fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(word, other_word)| word & other_word != 0)
    }

    fn remove_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(word, other_word)| *word &= !other_word);
    }
}

#[derive(Clone, Copy, Default)]
struct Line {
    holders: RankSet,
    /// The index of its history in the call that last wrote it, or 0.
    history: u32,
    /// 0 if it has never been written.
    call: u16,
    writer: u8,
}

/// A change to a word, with its writer's clocks.
struct Change {
    at: usize,
    added: u64,
    writer: usize,
    time: f64,
    critical_path: usize,
}

/// What has happened to the words of one line during this call.
#[derive(Default)]
struct History {
    changes: Vec<Change>,
    /// How many ranks have queued to add to a counter, and when the last is served.
    queue_length: usize,
    free: f64,
}

/// The ranks that share a rank's cache and node, and the lowest of each.
struct Neighbours {
    cache: RankSet,
    node: RankSet,
    interconnect: usize,
    node_link: usize,
    /// The time added to each byte that it copies, because the previous call exceeded its cache.
    spill_ns: f64,
}

#[derive(Clone, Copy, Default)]
struct RankState {
    costs: Costs,
    polled: RankSet,
    /// The time of the first change that its last step was too early to see.
    wake_time: Option<f64>,
    /// When the interconnect of the cache that this rank represents is free to send, and to receive.
    interconnect_free: [f64; 2],
    /// The same for the link of its node.
    node_link_free: [f64; 2],
    /// Its scratch memory, and the lines that it has brought into its cache.
    extra_bytes: usize,
}

pub(super) struct CostTracker {
    model: Model,
    neighbours: Vec<Neighbours>,
    /// Where the ranks' areas start, and the length of each.
    areas: (usize, usize),
    pages: Vec<Option<Box<[Line; PAGE_LINES]>>>,
    histories: Vec<History>,
    call: u16,
    rank_states: Vec<RankState>,
    totals: Costs,
    /// The ranks that are idle until their `wake_time`, or until a line that they hold is written.
    parked: RankSet,
    /// By interconnect and payload block: when the block arrived from another cache.
    arrivals: HashMap<(usize, usize), f64>,
    /// The time at which the current step began.
    now: f64,
}

fn get_line_range(at: usize, len: usize) -> Range<usize> {
    if len == 0 { 0..0 } else { at / CACHE_LINE_BYTES..(at + len).div_ceil(CACHE_LINE_BYTES) }
}

#[inline]
fn get_line(pages: &mut Vec<Option<Box<[Line; PAGE_LINES]>>>, number: usize) -> &mut Line {
    let page = number / PAGE_LINES;
    if page >= pages.len() {
        pages.resize(page + 1, None);
    }
    &mut pages[page].get_or_insert_with(|| Box::new([Line::default(); PAGE_LINES]))[number % PAGE_LINES]
}

/// A cache miss on a line that another core held.
struct Miss {
    writer: usize,
    far: bool,
    /// No core of the node held it.
    remote: bool,
}

impl CostTracker {
    pub fn new(model: Model, places: Vec<Place>, areas: (usize, usize)) -> Self {
        assert!(
            places.len() <= MAX_SIMULATED_RANKS,
            "costs are counted for at most {MAX_SIMULATED_RANKS} ranks"
        );
        let neighbours = places.iter().map(|&place| Neighbours {
            cache: RankSet::of((0..places.len()).filter(|&rank| places[rank] == place)),
            node: RankSet::of((0..places.len()).filter(|&rank| places[rank].node == place.node)),
            interconnect: places.iter().take_while(|&&other| other != place).count(),
            node_link: places.iter().take_while(|other| other.node != place.node).count(),
            spill_ns: 0.0,
        });
        Self {
            model,
            neighbours: neighbours.collect(),
            areas,
            pages: Vec::new(),
            histories: vec![History::default()],
            call: 1,
            rank_states: vec![RankState::default(); places.len()],
            totals: Costs::default(),
            parked: RankSet::default(),
            arrivals: HashMap::new(),
            now: 0.0,
        }
    }

    /// The `running` rank that can make progress earliest.
    pub fn next_rank(&mut self, running: impl Iterator<Item = usize>) -> Option<usize> {
        let due = |rank: usize| {
            let RankState { costs, wake_time, .. } = &self.rank_states[rank];
            Some((rank, costs.time.max(if self.parked.contains(rank) { (*wake_time)? } else { 0.0 })))
        };
        let (rank, time) = running.filter_map(due).min_by(|a, b| a.1.total_cmp(&b.1))?;
        (self.now, self.rank_states[rank].costs.time, self.rank_states[rank].wake_time) = (time, time, None);
        self.parked.remove_all(&RankSet::of([rank]));
        Some(rank)
    }

    pub fn park(&mut self, rank: usize) {
        self.parked.insert(rank);
    }

    /// Returns the costs since the previous call. Resets all clocks, and keeps the cache contents.
    pub fn end_call(&mut self, buffer_bytes: usize) -> Costs {
        if let Some(strict) = self.model.strict {
            for neighbours in &mut self.neighbours {
                let members =
                    self.rank_states.iter().enumerate().filter(|&(rank, _)| neighbours.cache.contains(rank));
                let (capacity, used) = members.fold((0, 0), |(capacity, used), (_, state)| {
                    let own_bytes = buffer_bytes + state.costs.segment + state.extra_bytes;
                    (capacity + strict.cache_bytes_per_core, used + own_bytes)
                });
                neighbours.spill_ns = (1.0 - capacity as f64 / used as f64).max(0.0) / strict.memory_gbs;
            }
        }
        let mut costs = std::mem::take(&mut self.totals);
        for state in self.rank_states.iter_mut().map(std::mem::take) {
            let polled = state.polled.0.iter().map(|word| word.count_ones() as usize).sum();
            let time = costs.time.max(state.costs.time);
            costs = Costs { time, ..costs.merge(Costs { polled, ..state.costs }) };
        }
        self.histories.truncate(1);
        self.arrivals.clear();
        (self.call, self.parked) = (self.call + 1, RankSet::default());
        costs
    }

    #[inline]
    fn fetch(&mut self, rank: usize, number: usize) -> Option<Miss> {
        let line = get_line(&mut self.pages, number);
        let holders = line.holders;
        line.holders.insert(rank);
        if holders.contains(rank) || line.call == 0 {
            return None;
        }
        let (writer, far) = (usize::from(line.writer), !holders.intersects(&self.neighbours[rank].cache));
        self.totals.cache_crossings += usize::from(far);
        let remote = !holders.intersects(&self.neighbours[rank].node);
        self.totals.node_crossings += usize::from(remote);
        self.rank_states[rank].extra_bytes += usize::from(far) * CACHE_LINE_BYTES;
        let own = &mut self.rank_states[rank].costs;
        (own.critical_path, own.misses_taken) = (own.critical_path.max(1), own.misses_taken + 1);
        self.rank_states[writer].costs.misses_served += 1;
        Some(Miss { writer, far, remote })
    }

    /// Gives `rank` exclusive ownership of a line, invalidating all other copies.
    #[inline]
    fn acquire_exclusive(&mut self, rank: usize, number: usize) {
        let line = get_line(&mut self.pages, number);
        self.parked.remove_all(&line.holders);
        if line.call != self.call {
            (line.call, line.history) = (self.call, 0);
            self.rank_states[rank].costs.segment += CACHE_LINE_BYTES;
        }
        (line.holders, line.writer) = (RankSet::of([rank]), rank as u8);
    }

    /// The history of a line that has been written during this call.
    fn get_history(&mut self, number: usize) -> &mut History {
        let line = get_line(&mut self.pages, number);
        if line.history == 0 {
            line.history = self.histories.len() as u32;
            self.histories.push(History::default());
        }
        &mut self.histories[line.history as usize]
    }

    fn get_latency(&self, far: bool, remote: bool) -> f64 {
        match self.model.strict {
            Some(strict) if remote => strict.remote_ns,
            _ if far => self.model.far_ns,
            _ => self.model.near_ns,
        }
    }

    /// Fetches the line of a word. Returns the latency, if it missed.
    fn poll(&mut self, rank: usize, at: usize) -> Option<f64> {
        let owner = at.checked_sub(self.areas.0).map(|at| at / self.areas.1);
        if let Some(owner) = owner.filter(|&owner| owner != rank && owner < self.rank_states.len()) {
            self.rank_states[rank].polled.insert(owner);
        }
        self.fetch(rank, at / CACHE_LINE_BYTES).map(|miss| self.get_latency(miss.far, miss.remote))
    }

    /// Returns how much of the word's value was added too late for `rank` to see it.
    pub fn load(&mut self, rank: usize, at: usize) -> u64 {
        let issued =
            self.rank_states[rank].costs.time + self.poll(rank, at).unwrap_or(0.0) / self.model.overlap;
        let Line { call, history, .. } = *get_line(&mut self.pages, at / CACHE_LINE_BYTES);
        let changes = &self.histories[if call == self.call { history as usize } else { 0 }].changes;
        let RankState { costs: Costs { mut critical_path, .. }, mut wake_time, .. } = self.rank_states[rank];
        let (mut time, mut unseen) = (issued, 0u64);
        for change in changes.iter().filter(|change| change.at == at && change.writer != rank) {
            if change.time > issued {
                unseen = unseen.wrapping_add(change.added);
                wake_time = Some(wake_time.map_or(change.time, |wake_time| wake_time.min(change.time)));
            } else {
                let Neighbours { cache, node, .. } = &self.neighbours[rank];
                let [far, remote] = [cache, node].map(|ranks| !ranks.contains(change.writer));
                time = time.max(change.time + self.get_latency(far, remote));
                critical_path = critical_path.max(change.critical_path + 1);
            }
        }
        let own = &mut self.rank_states[rank];
        (own.costs.time, own.costs.critical_path, own.wake_time) = (time, critical_path, wake_time);
        unseen
    }

    /// A store takes no time: its latency is part of the cache-line transfer, which is charged to the load. In the
    /// strict model, one that follows another rank's in the same call costs as much as an addition.
    pub fn store(&mut self, rank: usize, at: usize, added: u64) {
        let Line { call, writer, .. } = *get_line(&mut self.pages, at / CACHE_LINE_BYTES);
        if self.model.strict.is_some() && call == self.call && usize::from(writer) != rank {
            self.queue_for_line(rank, at);
        }
        self.acquire_exclusive(rank, at / CACHE_LINE_BYTES);
        let Costs { time, critical_path, .. } = self.rank_states[rank].costs;
        if added != 0 {
            self.get_history(at / CACHE_LINE_BYTES).changes.push(Change {
                at,
                added,
                writer: rank,
                time,
                critical_path,
            });
        }
    }

    /// Additions to a counter are serialized, and each costs one cache-line transfer.
    pub fn add(&mut self, rank: usize, at: usize, added: u64) {
        self.queue_for_line(rank, at);
        self.store(rank, at, added);
    }

    fn queue_for_line(&mut self, rank: usize, at: usize) {
        if let Some(latency) = self.poll(rank, at) {
            self.acquire_exclusive(rank, at / CACHE_LINE_BYTES);
            let (now, history) = (self.now, self.get_history(at / CACHE_LINE_BYTES));
            let (queue_length, free) = (history.queue_length + 1, history.free.max(now) + latency);
            (history.queue_length, history.free) = (queue_length, free);
            let own = &mut self.rank_states[rank].costs;
            (own.time, own.critical_path) =
                (free.max(own.time + latency), own.critical_path.max(queue_length));
        }
    }

    pub fn charge_private_work(&mut self, rank: usize, work: PrivateWork) {
        let Some(strict) = self.model.strict else { return };
        let (own, spill_ns) = (&mut self.rank_states[rank], self.neighbours[rank].spill_ns);
        match work {
            PrivateWork::Copy(len) => own.costs.time += len as f64 * (1.0 / self.model.local_gbs + spill_ns),
            PrivateWork::Reduce(len) => own.costs.time += len as f64 / strict.reduce_gbs,
            PrivateWork::Scratch(len) => own.extra_bytes += len,
            PrivateWork::Steps(count) => own.costs.time += count as f64 * strict.step_ns,
        }
    }

    pub fn write(&mut self, rank: usize, at: usize, len: usize) {
        let mut shared_len = 0;
        for number in get_line_range(at, len) {
            let Line { holders, call, .. } = *get_line(&mut self.pages, number);
            shared_len += usize::from(call != 0 && holders != RankSet::of([rank])) * CACHE_LINE_BYTES;
            self.acquire_exclusive(rank, number);
        }
        let (local_gbs, own) = (self.model.local_gbs, &mut self.rank_states[rank].costs);
        (own.copied, own.time) = (own.copied + len, own.time + len as f64 / local_gbs);
        if let Some(strict) = self.model.strict {
            own.time += shared_len.min(len) as f64 * (1.0 / strict.overwrite_gbs - 1.0 / local_gbs)
                + len as f64 * self.neighbours[rank].spill_ns;
        }
    }

    pub fn read(&mut self, rank: usize, at: usize, len: usize) {
        let (mut near, mut far, mut remote, mut last) = (0, 0, 0, None);
        for number in get_line_range(at, len) {
            if let Some(miss) = self.fetch(rank, number) {
                *if miss.far { &mut far } else { &mut near } += CACHE_LINE_BYTES;
                remote += usize::from(miss.remote) * CACHE_LINE_BYTES;
                last = Some(miss);
            }
        }
        self.totals.payload_crossings += far / CACHE_LINE_BYTES;
        let (model, mut time) = (self.model, self.rank_states[rank].costs.time);
        if last.is_some() {
            time += self.get_latency(far > 0, remote > 0);
        }
        time += len.saturating_sub(near + far) as f64 / model.local_gbs
            + near as f64 / model.near_gbs
            + far as f64 / model.far_gbs;
        if let Some((strict, miss)) = model.strict.zip(last.as_ref()) {
            time += remote as f64 * (1.0 / strict.remote_gbs - 1.0 / model.far_gbs)
                + len as f64 * self.neighbours[rank].spill_ns;
            for (direction, end) in [miss.writer, rank].into_iter().enumerate().filter(|_| remote > 0) {
                let free = &mut self.rank_states[self.neighbours[end].node_link].node_link_free[direction];
                *free = free.max(self.now) + remote as f64 / strict.node_link_gbs;
                time = time.max(*free);
            }
        }
        if let Some(miss) = last.filter(|_| far > 0) {
            for (direction, end) in [miss.writer, rank].into_iter().enumerate() {
                let free =
                    &mut self.rank_states[self.neighbours[end].interconnect].interconnect_free[direction];
                *free = free.max(self.now) + far as f64 / model.interconnect_gbs;
                time = time.max(*free);
            }
        }
        // A neighbour that fetched the bytes may have been simulated first and yet get them later.
        let interconnect = self.neighbours[rank].interconnect;
        for block in (at / BLOCK_BYTES..(at + len) / BLOCK_BYTES).filter(|_| len >= BLOCK_BYTES) {
            if far > 0 {
                self.arrivals.insert((interconnect, block), time);
            } else if near > 0 {
                time = time.max(self.arrivals.get(&(interconnect, block)).copied().unwrap_or_default());
            }
        }
        let own = &mut self.rank_states[rank].costs;
        (own.copied, own.time) = (own.copied + len, time);
    }
}
