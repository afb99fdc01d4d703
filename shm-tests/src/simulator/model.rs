//! The parameters and results of the cost model.

use shmcoll::internals::MachineFigures;

/// The latencies and bandwidths of a machine. 1 GB/s is one byte per nanosecond.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// From a store to the load that sees it, within one cache.
    pub near_ns: f64,
    /// The same between caches.
    pub far_ns: f64,
    /// One core copying bytes that it holds.
    pub local_gbs: f64,
    /// One core copying from another of its cache.
    pub near_gbs: f64,
    /// One core copying from another cache.
    pub far_gbs: f64,
    /// The total bandwidth between one cache and the others, in each direction.
    pub interconnect_gbs: f64,
    /// How many misses on flags that are already set one core overlaps.
    pub overlap: f64,
    pub strict: Option<StrictModel>,
}

/// The further charges of the strict model, in which stores to a line that another core has written also queue.
#[derive(Clone, Copy, Debug)]
pub struct StrictModel {
    /// From a store to the load that sees it, between NUMA nodes.
    pub remote_ns: f64,
    /// One core copying from another node.
    pub remote_gbs: f64,
    /// The total bandwidth between one node and the others, in each direction.
    pub node_link_gbs: f64,
    /// One core overwriting lines that others hold.
    pub overwrite_gbs: f64,
    /// One core reducing, per byte of its operands.
    pub reduce_gbs: f64,
    /// The instructions of one step of a schedule.
    pub step_ns: f64,
    /// A cache's capacity for each of its cores.
    pub cache_bytes_per_core: usize,
    /// One core's share of the memory bandwidth, for the part of a call that its cache cannot hold.
    pub memory_gbs: f64,
}

impl Model {
    /// The speeds that `docs/scaling.md` uses.
    pub const DEFAULT: Self = Self {
        near_ns: 35.0,
        far_ns: 230.0,
        local_gbs: 50.0,
        near_gbs: 19.0,
        far_gbs: 15.0,
        interconnect_gbs: 26.0,
        overlap: 4.0,
        strict: None,
    };

    /// Its further figures are assumed.
    pub const STRICT: Self = Self {
        strict: Some(StrictModel {
            remote_ns: 400.0,
            remote_gbs: 10.0,
            node_link_gbs: 60.0,
            overwrite_gbs: 25.0,
            reduce_gbs: 50.0,
            step_ns: 25.0,
            cache_bytes_per_core: 4 << 20,
            memory_gbs: 3.25,
        }),
        ..Self::DEFAULT
    };

    /// The figures of this machine, as its ranks would measure them. `defaults` has those that they cannot.
    pub fn get_figures(&self, defaults: MachineFigures) -> MachineFigures {
        let (remote_ns, remote_gbs, step_ns) =
            self.strict.map_or((self.far_ns, self.far_gbs, 0.0), |strict| {
                (strict.remote_ns, strict.remote_gbs, strict.step_ns)
            });
        MachineFigures {
            latency_ns: [self.near_ns, self.far_ns, remote_ns],
            read_gbs: [self.near_gbs, self.far_gbs, remote_gbs],
            local_gbs: self.local_gbs,
            link_gbs: [self.interconnect_gbs, defaults.link_gbs[1]],
            overlap: self.overlap,
            step_ns,
            schedule_ns: 0.0,
            level_ns: 0.0,
        }
    }
}

/// The costs of one call. The crossings are totals, and the other counts are maxima over the ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// The longest chain of dependent cache-line transfers between cores.
    pub critical_path: usize,
    /// Other ranks whose flags a rank loads.
    pub polled: usize,
    /// Misses on lines that a rank wrote.
    pub misses_served: usize,
    /// A rank's own misses.
    pub misses_taken: usize,
    /// Lines that enter another cache.
    pub cache_crossings: usize,
    /// Those of them that enter as payload.
    pub payload_crossings: usize,
    /// Lines that enter another node.
    pub node_crossings: usize,
    /// Bytes that a rank copies into or out of the segment.
    pub copied: usize,
    /// Bytes of the segment that a rank writes to, in whole lines.
    pub segment: usize,
    /// Modelled nanoseconds from a common start until the last rank ends.
    pub time: f64,
}

impl Costs {
    /// The larger of each count, and the sum of the times.
    pub(super) fn merge(self, other: Self) -> Self {
        Self {
            critical_path: self.critical_path.max(other.critical_path),
            polled: self.polled.max(other.polled),
            misses_served: self.misses_served.max(other.misses_served),
            misses_taken: self.misses_taken.max(other.misses_taken),
            cache_crossings: self.cache_crossings.max(other.cache_crossings),
            payload_crossings: self.payload_crossings.max(other.payload_crossings),
            node_crossings: self.node_crossings.max(other.node_crossings),
            copied: self.copied.max(other.copied),
            segment: self.segment.max(other.segment),
            time: self.time + other.time,
        }
    }
}
