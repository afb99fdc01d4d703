//! Requests as futures, under a minimal executor and under tokio, and `ReadySet`.

use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, raise};
use nix::time::ClockId;
use shmcoll::{Communicator, ErrorKind, InPlace, ReadySet, ReduceOp, op};

use crate::job::{
    LENGTHS, MIB, Semaphore, assert_error, assert_message, generate_message, options, poll_until,
    run_isolated, run_jobs, run_jobs_with_semaphore,
};

const WAKE_TIMEOUT: Duration = Duration::from_secs(60);

struct CallbackWaker<F>(F);

impl<F: Fn() + Send + Sync + 'static> Wake for CallbackWaker<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

fn create_waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(CallbackWaker(on_wake)).into()
}

/// Polls `future` only after a wake-up, so that a lost one fails the test.
fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let (sender, wake_ups) = mpsc::channel();
    let (waker, mut future) = (create_waker(move || _ = sender.send(())), pin!(future.into_future()));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => wake_ups.recv_timeout(WAKE_TIMEOUT).expect("the future was not woken"),
        }
    }
}

fn create_single_thread_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

fn count_threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

fn is_readable(ready_set: &ReadySet, timeout_ms: u16) -> bool {
    poll(&mut [PollFd::new(ready_set.as_fd(), PollFlags::POLLIN)], timeout_ms).unwrap() == 1
}

#[test]
fn awaiting_gives_the_buffers_and_the_status() {
    run_jobs(&[1, 2, 5], |comm| {
        block_on(async {
            let (rank, size) = (comm.rank(), comm.size());
            for len in LENGTHS {
                let buffer = if rank == 0 { generate_message(7, len) } else { vec![0; len] };
                assert_message(&comm.start(op::broadcast(buffer, 0)).unwrap().await.unwrap(), 7, len);

                let source = (rank + size - 1) % size;
                let mut receive = comm.start(op::receive(vec![0u8; len + 1], source, 0)).unwrap();
                let send = comm.start(op::send(generate_message(rank, len), (rank + 1) % size, 0)).unwrap();
                send.await.unwrap();
                let status = receive.finish_async().await.unwrap();
                assert_eq!((status.source, status.len), (source, len));
                assert_message(&receive.await.unwrap()[..len], source, len);
            }
            let mut persistent = comm.persistent(op::allreduce(InPlace, vec![0u64], ReduceOp::Sum)).unwrap();
            for round in 0..300 {
                persistent.buffers().unwrap().1[0] = round;
                persistent.start().unwrap();
                persistent.wait_async().await.unwrap();
                assert_eq!(persistent.buffers().unwrap().1, [round * size as u64]);
            }
        });
    });
}

#[test]
fn one_thread_runs_from_the_first_pending_poll_until_the_last_handle_is_dropped() {
    run_isolated(|| {
        let check = |mut comm: Communicator| {
            let duplicate = comm.duplicate().unwrap();
            let receive = comm.start(op::receive(vec![0u8], 0, 0)).unwrap();
            block_on(comm.start(op::send(vec![1u8], 0, 0)).unwrap()).unwrap();
            block_on(receive).unwrap();
            let mut requests =
                [&comm, &duplicate].map(|comm| comm.start(op::receive(vec![0u8], 0, 0)).unwrap());
            assert_eq!(count_threads(), 1);
            assert!(requests.iter_mut().all(|request| request.poll_ready(Waker::noop()).is_pending()));
            assert_eq!(count_threads(), 2);
            drop((comm, duplicate, requests));
            poll_until(|| count_threads() == 1);
            assert_eq!(shmcoll::spawn(1, |comm| comm.size()).unwrap(), [Ok(1)]);
        };
        assert_eq!(options().spawn(1, check).unwrap(), [Ok(())]);
    });
}

#[test]
fn a_waker_may_drop_the_last_handle() {
    run_isolated(|| {
        let semaphore = Semaphore::new();
        let check = |mut comm: Communicator| {
            if comm.rank() == 1 {
                semaphore.acquire(1);
                comm.send(&[1u8], 0, 0).unwrap();
                return assert_error(
                    &comm.barrier().unwrap_err(),
                    ErrorKind::PeerDied,
                    "dropped its communicator",
                );
            }
            let task = Arc::new(Mutex::new(Some(comm.start(op::receive(vec![0u8], 1, 0)).unwrap())));
            drop(comm);
            let waker_task = task.clone();
            let waker = create_waker(move || drop(waker_task.lock().unwrap().take()));
            assert!(task.lock().unwrap().as_mut().unwrap().poll_ready(&waker).is_pending());
            semaphore.release(1);
            poll_until(|| count_threads() == 1);
            assert!(task.lock().unwrap().is_none());
        };
        assert_eq!(options().spawn(2, check).unwrap(), [Ok(()), Ok(())]);
    });
}

#[test]
fn the_last_handle_may_be_dropped_under_a_lock_that_a_waker_needs() {
    run_isolated(|| {
        let semaphore = Semaphore::new();
        let check = |mut comm: Communicator| {
            if comm.rank() == 1 {
                semaphore.acquire(1);
                return comm.send(&[1u8], 0, 0).unwrap();
            }
            let (task_lock, (sender, wake_ups)) = (Arc::new(Mutex::new(())), mpsc::channel());
            let waker_lock = task_lock.clone();
            let waker = create_waker(move || {
                sender.send(()).unwrap();
                drop(waker_lock.lock());
            });
            let guard = task_lock.lock().unwrap();
            let mut request = comm.start(op::receive(vec![0u8], 1, 0)).unwrap();
            assert!(request.poll_ready(&waker).is_pending());
            semaphore.release(1);
            wake_ups.recv_timeout(WAKE_TIMEOUT).unwrap();
            drop((request, comm));
            drop(guard);
            poll_until(|| count_threads() == 1);
        };
        assert_eq!(options().spawn(2, check).unwrap(), [Ok(()), Ok(())]);
    });
}

#[test]
fn only_the_latest_waker_is_woken_and_a_panic_in_one_is_contained() {
    run_jobs(&[1], |comm| {
        let [mut first, mut second] = [0, 1].map(|tag| comm.start(op::receive(vec![0u8], 0, tag)).unwrap());
        let (sender, wake_ups) = mpsc::channel();
        assert!(first.poll_ready(&create_waker(|| panic!("expected panic in a waker"))).is_pending());
        for name in ["replaced", "latest"] {
            let sender = sender.clone();
            assert!(second.poll_ready(&create_waker(move || sender.send(name).unwrap())).is_pending());
        }
        (0..2).for_each(|tag| comm.send(&[1u8], 0, tag).unwrap());
        assert_eq!(wake_ups.recv_timeout(WAKE_TIMEOUT), Ok("latest"));
        assert_eq!([first, second].map(|request| block_on(request).unwrap()), [[1], [1]]);
        assert!(wake_ups.try_recv().is_err());
    });
}

#[test]
fn a_scope_ends_the_wait_of_a_forgotten_request() {
    run_jobs(&[1], |comm| {
        let mut buffer = [0u8];
        comm.set_timeout(Some(Duration::from_millis(200))).unwrap();
        shmcoll::scope(|scope| {
            let mut request = scope.start(comm, op::receive(&mut buffer, 0, 0)).unwrap();
            assert!(request.poll_ready(Waker::noop()).is_pending());
            std::mem::forget(request);
        });
        std::thread::sleep(Duration::from_millis(400));
        comm.check().unwrap();
    });
}

#[test]
fn a_dead_peer_fails_every_pending_future() {
    run_isolated(|| {
        let semaphore = Semaphore::new();
        let check = |mut comm: Communicator| {
            let duplicate = comm.duplicate().unwrap();
            if comm.rank() == 1 {
                semaphore.acquire(1);
                raise(Signal::SIGKILL).unwrap();
            }
            let mut barrier = comm.start(op::barrier()).unwrap();
            let mut receive = duplicate.start(op::receive(vec![3u8], 1, 0)).unwrap();
            assert!(barrier.poll_ready(Waker::noop()).is_pending());
            assert!(receive.poll_ready(Waker::noop()).is_pending());
            semaphore.release(1);
            assert_error(&block_on(barrier).unwrap_err().error, ErrorKind::PeerDied, "rank 1");
            let failed = block_on(receive).unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers.len()), (ErrorKind::PeerDied, 1));
        };
        assert_eq!(options().spawn(2, check).unwrap()[0], Ok(()));
    });
}

#[test]
fn a_mismatch_fails_the_future() {
    run_jobs_with_semaphore(&[2], |comm, semaphore| {
        let error = if comm.rank() == 0 {
            let mut request = comm.start(op::barrier()).unwrap();
            assert!(request.poll_ready(Waker::noop()).is_pending());
            semaphore.release(1);
            block_on(request).unwrap_err().error
        } else {
            semaphore.acquire(1);
            comm.allreduce(InPlace, &mut [1u8], ReduceOp::Sum).unwrap_err()
        };
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn the_communicator_timeout_applies_to_collectives_and_messages() {
    const TIMEOUT: Duration = Duration::from_millis(150);
    run_jobs_with_semaphore(&[2], |comm, semaphore| {
        let groups = [comm.duplicate().unwrap(), comm.duplicate().unwrap()];
        if comm.rank() == 1 {
            return semaphore.acquire(1);
        }
        groups.iter().for_each(|group| group.set_timeout(Some(TIMEOUT)).unwrap());
        let start = Instant::now();
        let error = block_on(groups[0].start(op::barrier()).unwrap()).unwrap_err().error;
        assert_error(&error, ErrorKind::Timeout, "waiting for rank 1");

        // A wait that has been given up does not time out.
        let mut receive = groups[1].start(op::receive(vec![0u8], 1, 0)).unwrap();
        assert!(pin!(receive.finish_async()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        std::thread::sleep(2 * TIMEOUT);
        groups[1].check().unwrap();
        assert_error(&block_on(receive).unwrap_err().error, ErrorKind::Timeout, "receive with tag 0");
        assert!(start.elapsed() >= 4 * TIMEOUT);
        semaphore.release(1);
    });
}

#[test]
fn each_of_many_pending_requests_is_woken_once_when_it_finishes() {
    const REQUEST_COUNT: u32 = 10_000;
    run_jobs(&[2], |comm| {
        if comm.rank() == 1 {
            comm.barrier().unwrap();
            return (0..REQUEST_COUNT).rev().for_each(|tag| comm.send(&[tag], 0, tag).unwrap());
        }
        let (sender, wake_ups) = mpsc::channel();
        let start_receive = |tag| {
            let (mut request, sender) =
                (comm.start(op::receive(vec![0u32], 1, tag)).unwrap(), sender.clone());
            assert!(request.poll_ready(&create_waker(move || sender.send(tag).unwrap())).is_pending());
            Some(request)
        };
        let mut requests: Vec<_> = (0..REQUEST_COUNT).map(start_receive).collect();
        comm.barrier().unwrap();
        for _ in 0..REQUEST_COUNT {
            let tag = wake_ups.recv_timeout(WAKE_TIMEOUT).unwrap();
            let mut request = requests[tag as usize].take().expect("the request was woken twice");
            assert!(request.poll_ready(Waker::noop()).is_ready());
            assert_eq!(request.wait().unwrap(), [tag]);
        }
    });
}

#[test]
fn an_idle_notifier_sleeps() {
    const PERIOD: Duration = Duration::from_millis(500);
    run_jobs(&[1], |comm| {
        let read_cpu_time = || Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap());
        let count_sleeps = || getrusage(UsageWho::RUSAGE_SELF).unwrap().voluntary_context_switches();
        let mut requests: Vec<_> =
            (0..10_000).map(|tag| comm.start(op::receive(vec![0u8], 0, tag)).unwrap()).collect();
        assert!(requests.iter_mut().all(|request| request.poll_ready(Waker::noop()).is_pending()));
        let start_cpu_time = read_cpu_time();
        std::thread::sleep(PERIOD);
        assert!(read_cpu_time() - start_cpu_time < PERIOD / 5);

        // With nothing pending, it has no timer either.
        drop(requests);
        poll_until(|| {
            let start_count = count_sleeps();
            std::thread::sleep(PERIOD);
            count_sleeps() - start_count <= 2
        });
        let (ready_set, mut receive) =
            (ReadySet::new().unwrap(), comm.start(op::receive(vec![0u8], 0, 0)).unwrap());
        assert!(receive.poll_ready(&ready_set.create_waker(0)).is_pending());
        comm.send(&[1u8], 0, 0).unwrap();
        assert!(is_readable(&ready_set, 60_000));
    });
}

#[test]
fn a_forked_child_gets_an_error_and_does_not_disturb_its_parent() {
    run_jobs(&[1], |comm| {
        let (ready_set, mut receive) =
            (ReadySet::new().unwrap(), comm.start(op::receive(vec![0u8], 0, 0)).unwrap());
        assert!(receive.poll_ready(&ready_set.create_waker(1)).is_pending());
        ready_set.create_waker(0).wake();
        // SAFETY: the child takes no lock that the notifier thread may hold, except glibc's, which `fork` resets.
        match unsafe { nix::unistd::fork() }.unwrap() {
            nix::unistd::ForkResult::Child => {
                let is_expected = ready_set.take_tokens().is_empty()
                    && block_on(receive).is_err_and(|failed| failed.error.kind() == ErrorKind::Forked);
                // SAFETY: it may be called at any time.
                unsafe { libc::_exit((!is_expected).into()) }
            }
            nix::unistd::ForkResult::Parent { child } => {
                let status = nix::sys::wait::waitpid(child, None).unwrap();
                assert_eq!(status, nix::sys::wait::WaitStatus::Exited(child, 0));
            }
        }
        assert!(is_readable(&ready_set, 0));
        comm.send(&[1u8], 0, 0).unwrap();
        assert_eq!(block_on(receive).unwrap(), [1]);
    });
}

#[test]
fn a_ready_set_is_readable_while_it_has_tokens() {
    let ready_set = ReadySet::new().unwrap();
    assert!(!is_readable(&ready_set, 0));
    [5, 3, 5].into_iter().for_each(|token| ready_set.create_waker(token).wake());
    assert!(is_readable(&ready_set, 0) && is_readable(&ready_set, 0));
    assert_eq!(ready_set.take_tokens(), [3, 5]);
    assert!(!is_readable(&ready_set, 0));

    let disabled_waker = ready_set.create_waker(1);
    disabled_waker.wake_by_ref();
    ready_set.reset();
    disabled_waker.wake();
    assert!(!is_readable(&ready_set, 0) && ready_set.take_tokens().is_empty());
}

#[test]
fn tokio_tasks_await_requests_on_several_threads() {
    run_jobs(&[3], |comm| {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let spawn_task = |_| {
            let group = comm.duplicate().unwrap();
            runtime.spawn(async move {
                for round in 0..100u64 {
                    let request = group.start(op::allreduce(InPlace, vec![round; 5000], ReduceOp::Sum));
                    assert_eq!(request.unwrap().await.unwrap().1, [3 * round; 5000]);
                }
                tokio::spawn(group.start(op::barrier()).unwrap().into_future()).await.unwrap().unwrap();
            })
        };
        let tasks: Vec<_> = (0..4).map(spawn_task).collect();
        tasks.into_iter().for_each(|task| block_on(task).unwrap());
    });
}

#[test]
fn other_tasks_run_while_a_request_is_pending() {
    run_jobs_with_semaphore(&[2], |comm, semaphore| {
        if comm.rank() == 1 {
            semaphore.acquire(1);
            return comm.barrier().unwrap();
        }
        let release_peer = async {
            for _ in 0..20 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            semaphore.release(1);
        };
        let barrier = comm.start(op::barrier()).unwrap();
        create_single_thread_runtime().block_on(async { tokio::join!(barrier, release_peer).0.unwrap() });
    });
}

#[test]
fn a_tokio_timeout_detaches_a_collective_and_cancels_a_receive() {
    run_isolated(|| {
        let (has_timed_out, has_finished) = (Semaphore::new(), Semaphore::new());
        run_jobs(&[2], |comm| {
            let mut values = vec![1u32; 2 * MIB];
            if comm.rank() == 1 {
                has_timed_out.acquire(1);
                comm.allreduce(InPlace, &mut values, ReduceOp::Sum).unwrap();
                assert!(values.iter().all(|&value| value == 2));
                has_finished.release(1);
                return comm.send(&[9u8], 0, 0).unwrap();
            }
            create_single_thread_runtime().block_on(async {
                let timeout = Duration::from_millis(30);
                let receive = comm.start(op::receive(vec![0u8], 1, 0)).unwrap();
                assert!(tokio::time::timeout(timeout, receive).await.is_err());
                let allreduce = comm.start(op::allreduce(InPlace, values, ReduceOp::Sum)).unwrap();
                assert!(tokio::time::timeout(timeout, allreduce).await.is_err());
                has_timed_out.release(1);
                // Only the notifier can advance the detached allreduce now.
                has_finished.acquire(1);
                assert_eq!(comm.start(op::receive(vec![0u8], 1, 0)).unwrap().await.unwrap(), [9]);
            });
        });
    });
}
