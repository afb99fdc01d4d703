//! `shmcoll inspect`: reads the state of a running job from another process, without modifying it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use crate::Result;
use crate::error::RankList;
use crate::segment::{self, Observer};
use crate::sys::process::read_stat;
use crate::sys::{read_monotonic_time, read_text};
use crate::transport::activity::{self, Activity};
use crate::transport::layout::{self, control};
use crate::transport::status::{self, MemberState};
use crate::transport::{Channel, Geometry};

/// A wait record that is older than this belongs to a request that the program has stopped polling.
const ACTIVITY_LIFETIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    /// The process of any rank, or of its launcher [default: list this user's jobs]
    pid: Option<u32>,
    /// Print an array of jobs as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Job {
    /// The pid of the lowest live rank.
    pid: u32,
    command: String,
    ranks: Vec<Rank>,
    summary: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Dead,
    Failed,
    Absent,
    Stopped,
    Closed,
    Joining,
    /// Not blocked, with an unfinished collective on the world communicator.
    Busy,
    Running,
    Waiting,
}

#[derive(Serialize)]
struct Rank {
    rank: usize,
    pid: Option<u32>,
    state: State,
    /// The call that the rank is waiting in, or else its latest collective on the world communicator.
    call: Option<Call>,
    waited_seconds: Option<f64>,
    /// World ranks.
    waiting_for: Vec<usize>,
    error: Option<String>,
    /// A record for each additional waiting thread, the longest wait first.
    other_threads: Vec<Rank>,
}

#[derive(Serialize)]
struct Call {
    title: String,
    name: String,
    /// A collective's sequence number, or a message's tag.
    number: u64,
    group: u64,
    phase: String,
}

pub fn main(arguments: &Arguments) -> Result<String> {
    let observers = arguments.pid.map_or_else(|| Ok(segment::list_jobs()), Observer::open)?;
    let jobs: Vec<Job> = observers.iter().map(Job::read).collect();
    Ok(match arguments.pid {
        _ if arguments.json => format!("{:#}\n", serde_json::json!(jobs)),
        Some(_) => jobs.iter().map(Job::format_details).collect::<Vec<_>>().join("\n"),
        None if jobs.is_empty() => "this user has no jobs\n".to_owned(),
        None => format_table(["PID", "RANKS", "COMMAND", "STATE"], jobs.into_iter().map(Job::into_row)),
    })
}

impl Job {
    fn read(job: &Observer) -> Self {
        let ranks: Vec<_> = (0..job.size()).map(|rank| Rank::read(job, rank)).collect();
        let pid = job.pid((0..job.size()).find(|&rank| job.is_alive(rank)).unwrap_or(0));
        let command = sanitize_text(&read_text(format!("/proc/{pid}/comm")).unwrap_or_default());
        Self { pid, command, summary: format_summary(&ranks), ranks }
    }

    fn format_details(&self) -> String {
        let headers = ["RANK", "PID", "STATE", "CALL", "PHASE", "WAITED", "DETAIL"];
        let rows = self.ranks.iter().flat_map(Rank::list_threads).map(Rank::format_row);
        format!("{}{}\n", format_table(headers, rows), self.summary)
    }

    fn into_row(self) -> [String; 4] {
        [self.pid.to_string(), self.ranks.len().to_string(), self.command, self.summary]
    }
}

impl Call {
    fn from_activity(activity: Activity) -> Self {
        let (name, phase) = (activity.get_call_name(), activity.get_phase_name());
        Self { title: activity.to_string(), name, number: activity.number, group: activity.group, phase }
    }
}

impl Rank {
    fn read(job: &Observer, rank: usize) -> Self {
        let mut waits = Activity::read_all(job.rank_area(rank), |offset| job.load(offset));
        waits.retain(|wait| read_monotonic_time() < Duration::from_nanos(wait.updated) + ACTIVITY_LIFETIME);
        waits.sort_by_key(|wait| wait.since);
        let others = waits.iter().skip(1).map(|&wait| Self::read_thread(job, rank, Some(wait)));
        let other_threads = others.filter(|thread| thread.state == State::Waiting).collect();
        Self { other_threads, ..Self::read_thread(job, rank, waits.first().copied()) }
    }

    fn list_threads(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.other_threads)
    }

    fn read_thread(job: &Observer, rank: usize, wait: Option<Activity>) -> Self {
        let (area, load) = (job.rank_area(rank), |offset| job.load(offset));
        // Check the liveness lock first, so that a rank that closes and exits between the reads is not dead.
        let (alive, pid) = (job.is_alive(rank), Some(job.pid(rank)).filter(|&pid| pid != 0));
        let world = area + layout::rank::WORLD;
        let member_state = status::read_member_state_with(world, rank, |offset, _| load(offset));
        let is_stopped = pid.and_then(read_stat).is_some_and(|stat| matches!(stat.state, 'T' | 't'));
        let wait = wait.filter(|_| alive && !is_stopped);
        let latest = Channel::read_newest_call(world + control::RING, Geometry::WORLD, load);
        let state = match member_state {
            _ if wait.is_some() => State::Waiting,
            MemberState::Failed(_) => State::Failed,
            MemberState::Closed(_) => State::Closed,
            MemberState::Live | MemberState::Closing(_) => match pid {
                None => State::Absent,
                _ if !alive => State::Dead,
                _ if is_stopped => State::Stopped,
                _ if job.is_joining() => State::Joining,
                _ if latest.is_some_and(|(.., finished)| !finished) => State::Busy,
                _ => State::Running,
            },
        };
        let activity = wait.or(latest.map(|(number, signature, finished)| {
            let phase = if finished { "Finished" } else { "Unfinished" };
            Activity::new(0, signature.get_collective_name(), number, phase)
        }));
        let call = activity.map(Call::from_activity);
        let waited = wait.map(|wait| read_monotonic_time().saturating_sub(Duration::from_nanos(wait.since)));
        let waited_seconds = waited.map(|waited| waited.as_secs_f64());
        let is_awaited = |&peer: &usize| wait.is_some_and(|wait| wait.is_awaiting(peer));
        let waiting_for = (0..job.size()).filter(is_awaited).collect();
        let error = if let MemberState::Failed(error) = member_state { Some(error) } else { None };
        let error = error.map(|error| sanitize_text(&error.to_string()));
        Self { rank, pid, state, call, waited_seconds, waiting_for, error, other_threads: Vec::new() }
    }

    fn format_row(&self) -> [String; 7] {
        let call = self.call.as_ref();
        let awaited = (!self.waiting_for.is_empty()).then(|| format!("for {}", RankList(&self.waiting_for)));
        [
            Some(self.rank.to_string()),
            self.pid.map(|pid| pid.to_string()),
            serde_json::json!(self.state).as_str().map(str::to_owned),
            call.map(|call| call.title.clone()),
            call.map(|call| call.phase.clone()),
            self.waited_seconds.map(format_duration),
            awaited.or(self.error.clone()),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    }

    /// The predicate for the summary: the singular and plural verb, and the complement.
    fn format_predicate(&self) -> ([&'static str; 2], String) {
        let (is, has) = (["is", "are"], ["has", "have"]);
        let title = self.call.as_ref().map_or("", |call| &call.title);
        match self.state {
            State::Dead => (has, "died".into()),
            State::Failed => (has, format!("failed: {}", self.error.as_deref().unwrap_or_default())),
            State::Absent => (has, "not arrived".into()),
            State::Stopped => (is, "stopped".into()),
            State::Closed => (has, "closed".into()),
            State::Joining => (is, "joining".into()),
            State::Busy => (is, format!("busy with {title}")),
            State::Running => (is, "not in a collective".into()),
            State::Waiting => (is, format!("waiting in {title}")),
        }
    }
}

/// The summary line: the wait that is closest to a root cause, or else the states of the ranks.
fn format_summary(ranks: &[Rank]) -> String {
    let (waiting, others): (Vec<_>, Vec<_>) =
        ranks.iter().flat_map(Rank::list_threads).partition(|rank| rank.state == State::Waiting);
    let has_cause = |rank: &&Rank| rank.waiting_for.iter().any(|&peer| ranks[peer].state != State::Waiting);
    let get_priority = |rank_set: &Vec<&Rank>| (rank_set.iter().any(has_cause), rank_set.len());
    let Some(rank_set) = group_by_state(waiting).into_iter().rev().max_by_key(get_priority) else {
        return format_clauses(others, "");
    };
    let members = list_rank_numbers(&rank_set);
    let awaited: BTreeSet<_> = rank_set.iter().flat_map(|rank| rank.waiting_for.iter().copied()).collect();
    let nonmembers = awaited.iter().filter(|peer| !members.contains(peer)).map(|&peer| &ranks[peer]);
    let awaited_text = match nonmembers.collect::<Vec<_>>() {
        _ if awaited.is_empty() => activity::NO_ROOT.to_owned(),
        nonmembers if nonmembers.is_empty() => "each other".to_owned(),
        nonmembers => format_clauses(nonmembers, ", which"),
    };
    let shortest = rank_set.iter().filter_map(|rank| rank.waited_seconds).fold(f64::MAX, f64::min);
    let title = rank_set[0].call.as_ref().map_or("", |call| &call.title);
    let has = if members.len() == 1 { "has" } else { "have" };
    format!("{} {has} waited {} in {title} for {awaited_text}", RankList(&members), format_duration(shortest))
}

/// Groups `ranks` by state and predicate, the most severe state first.
fn group_by_state(ranks: Vec<&Rank>) -> Vec<Vec<&Rank>> {
    let mut rank_sets = BTreeMap::<_, Vec<_>>::new();
    for rank in ranks {
        rank_sets.entry((rank.state, rank.format_predicate())).or_default().push(rank);
    }
    rank_sets.into_values().collect()
}

/// Formats "rank 3 has died; ranks 0-2 are joining", with `verb_prefix` before each verb.
fn format_clauses(ranks: Vec<&Rank>, verb_prefix: &str) -> String {
    const MAX_CLAUSES: usize = 4;
    let rank_sets = group_by_state(ranks);
    let clause = |rank_set: &Vec<&Rank>| {
        let (verbs, rest) = rank_set[0].format_predicate();
        let members = list_rank_numbers(rank_set);
        format!("{}{verb_prefix} {} {rest}", RankList(&members), verbs[usize::from(members.len() > 1)])
    };
    let rest = (rank_sets.len() > MAX_CLAUSES).then(|| "and others".to_owned());
    rank_sets.iter().take(MAX_CLAUSES).map(clause).chain(rest).collect::<Vec<_>>().join("; ")
}

fn list_rank_numbers(rank_set: &[&Rank]) -> Vec<usize> {
    rank_set.iter().map(|rank| rank.rank).collect::<BTreeSet<_>>().into_iter().collect()
}

fn format_duration(seconds: f64) -> String {
    if seconds < 1.0 { format!("{} ms", (seconds * 1e3) as u64) } else { format!("{} s", seconds as u64) }
}

/// Replaces control characters, so that another process's text cannot inject terminal escapes.
fn sanitize_text(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

fn format_table<const N: usize>(headers: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = std::iter::once(headers.map(str::to_owned)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
