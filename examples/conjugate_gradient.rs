//! Solves Poisson's equation on a square by conjugate gradients. Each rank holds a band of the grid's rows,
//! exchanges halo rows with its neighbours, and computes dot products with allreduce.
//!
//! ```sh
//! cargo build --release --bin shmcoll --example conjugate_gradient
//! target/release/shmcoll run -n 2 -- target/release/examples/conjugate_gradient --side 512
//! ```

use std::ops::Range;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use shmcoll::{Communicator, Error, ErrorKind, InPlace, ReduceOp, Result, op};

/// Solves Poisson's equation on a square, and compares the result with the known solution.
#[derive(Parser)]
struct Arguments {
    /// Grid points along each side
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u16).range(1..=16384))]
    side: u16,
}

/// The iteration stops when the residual has shrunk by this factor.
const TOLERANCE: f64 = 1e-10;
const HALO_TAG: u32 = 0;

/// This rank's rows of the grid.
struct Band {
    side: usize,
    rows: Range<usize>,
    /// The rows just above and just below. At the grid's edge they stay zero.
    halos: [Vec<f64>; 2],
}

impl Band {
    fn new(comm: &Communicator, side: usize) -> Result<Self> {
        let (rank, size) = (comm.rank(), comm.size());
        if side < size {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("{side} rows are too few for {size} ranks"),
            ));
        }
        let rows = side * rank / size..side * (rank + 1) / size;
        Ok(Self { side, rows, halos: [vec![0.0; side], vec![0.0; side]] })
    }

    /// Sets `out` to the five-point Laplacian of `x`. The halo exchange overlaps the inner rows' update.
    fn apply(&mut self, comm: &Communicator, x: &[f64], out: &mut [f64]) -> Result<()> {
        let (side, last) = (self.side, self.rows.len() - 1);
        let row = |index: usize| &x[index * side..][..side];
        let neighbours =
            [comm.rank().checked_sub(1), Some(comm.rank() + 1).filter(|&rank| rank < comm.size())];
        shmcoll::scope(|scope| {
            let (mut receives, mut sends) = (Vec::new(), Vec::new());
            for ((neighbour, halo), edge) in neighbours.into_iter().zip(&mut self.halos).zip([0, last]) {
                let Some(neighbour) = neighbour else { continue };
                receives.push(scope.start(comm, op::receive(&mut halo[..], neighbour, HALO_TAG))?);
                sends.push(scope.start(comm, op::send(row(edge), neighbour, HALO_TAG))?);
            }
            for index in 1..last {
                apply_stencil(row(index - 1), row(index), row(index + 1), &mut out[index * side..]);
            }
            shmcoll::wait_all(&mut receives).and(shmcoll::wait_all(&mut sends))
        })?;
        for index in [0, last] {
            let above = if index == 0 { &self.halos[0] } else { row(index - 1) };
            let below = if index == last { &self.halos[1] } else { row(index + 1) };
            apply_stencil(above, row(index), below, &mut out[index * side..]);
        }
        Ok(())
    }

    /// `function` at each point of the band, with the grid inside the unit square.
    fn sample(&self, function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        let coordinate = |index: usize| (index + 1) as f64 / (self.side + 1) as f64;
        let points = self.rows.start * self.side..self.rows.end * self.side;
        points.map(|point| function(coordinate(point % self.side), coordinate(point / self.side))).collect()
    }
}

fn apply_stencil(above: &[f64], row: &[f64], below: &[f64], out: &mut [f64]) {
    for column in 0..row.len() {
        let horizontal_sum =
            row.get(column.wrapping_sub(1)).unwrap_or(&0.0) + row.get(column + 1).unwrap_or(&0.0);
        out[column] = 4.0 * row[column] - above[column] - below[column] - horizontal_sum;
    }
}

/// All ranks get the same bits, so all of them stop at the same iteration.
fn dot(comm: &mut Communicator, a: &[f64], b: &[f64]) -> Result<f64> {
    let mut sum = [a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>()];
    comm.allreduce(InPlace, &mut sum, ReduceOp::Sum).map(|()| sum[0])
}

/// Returns this rank's part of the solution for the right-hand side `residual`, and the iteration count.
fn solve(comm: &mut Communicator, band: &mut Band, mut residual: Vec<f64>) -> Result<(Vec<f64>, usize)> {
    let mut direction = residual.clone();
    let (mut x, mut laplacian) = (vec![0.0; residual.len()], vec![0.0; residual.len()]);
    let mut norm_squared = dot(comm, &residual, &residual)?;
    let threshold = norm_squared * TOLERANCE * TOLERANCE;
    let mut iterations = 0;
    while norm_squared > threshold {
        band.apply(comm, &direction, &mut laplacian)?;
        let alpha = norm_squared / dot(comm, &direction, &laplacian)?;
        x.iter_mut().zip(&direction).for_each(|(x, direction)| *x += alpha * direction);
        residual.iter_mut().zip(&laplacian).for_each(|(residual, laplacian)| *residual -= alpha * laplacian);
        let previous = std::mem::replace(&mut norm_squared, dot(comm, &residual, &residual)?);
        let beta = norm_squared / previous;
        direction.iter_mut().zip(&residual).for_each(|(direction, new)| *direction = new + beta * *direction);
        iterations += 1;
    }
    Ok((x, iterations))
}

/// Returns the maximum error at any point, and the iteration count.
fn solve_known_problem(comm: &mut Communicator, side: usize) -> Result<(f64, usize)> {
    let mut band = Band::new(comm, side)?;
    // The stencil is exact for a cubic, so the only error is the solver's.
    let (x_factor, y_factor) = (|x: f64| x - x * x * x, |y: f64| y - y * y);
    let area = ((side + 1) as f64).powi(-2);
    let right_hand_side = band.sample(|x, y| area * (6.0 * x * y_factor(y) + 2.0 * x_factor(x)));
    let (solution, iterations) = solve(comm, &mut band, right_hand_side)?;
    let exact = band.sample(|x, y| x_factor(x) * y_factor(y));
    let errors = solution.iter().zip(exact).map(|(solution, exact)| (solution - exact).abs());
    let mut max_error = [errors.max_by(f64::total_cmp).unwrap_or(0.0)];
    comm.allreduce(InPlace, &mut max_error, ReduceOp::Max).map(|()| (max_error[0], iterations))
}

fn run(side: usize) -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let start = Instant::now();
    let (error, iterations) = solve_known_problem(&mut comm, side)?;
    if comm.rank() == 0 {
        let (ranks, time) = (comm.size(), start.elapsed());
        println!(
            "{side} by {side} points, {ranks} ranks: error {error:.1e}, {iterations} iterations, {time:.1?}"
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse().side.into()) else { return ExitCode::SUCCESS };
    eprintln!("conjugate_gradient: {error}");
    ExitCode::FAILURE
}

#[test]
fn the_known_solution_is_found_on_any_number_of_ranks() {
    shmcoll::testing::isolate(|| {
        for ranks in [1, 2, 3, 5] {
            shmcoll::testing::ranks(ranks, |mut comm| {
                for side in [ranks, 7, 41] {
                    let (error, iterations) = solve_known_problem(&mut comm, side).unwrap();
                    assert!(error < 1e-9 && iterations <= 4 * side, "{side}: {error:e} after {iterations}");
                }
            });
        }
    });
}
