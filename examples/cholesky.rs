//! A right-looking tiled Cholesky factorisation on a 2-D block-cyclic grid.
//!
//! ```sh
//! cargo run --release --example cholesky -- -n 2 --size 4096
//! shmcoll run -n 6 -- target/release/examples/cholesky --grid 2x3
//! ```

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, MatMut, MatRef, Par};
use shmcoll::{
    BlockCyclic, Communicator, Distribution, Error, ErrorKind, InPlace, ReduceOp, Request, Result,
    SharedView, TileRange,
};

/// Factorises a random positive definite matrix, and prints the residual and the speed.
#[derive(Parser)]
struct Arguments {
    /// How many processes to fork [default: join those of the launcher]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// Rows and columns of the matrix
    #[arg(long, default_value_t = 4096, value_parser = RangedU64ValueParser::<usize>::from(1..=1 << 16))]
    size: usize,
    /// Rows and columns of a tile
    #[arg(long, default_value_t = 256, value_parser = RangedU64ValueParser::<usize>::from(1..))]
    tile: usize,
    /// Rows and columns of ranks, as 2x3 [default: the most nearly square grid]
    #[arg(long, value_parser = parse_grid)]
    grid: Option<(usize, usize)>,
}

fn parse_grid(text: &str) -> Result<(usize, usize), &'static str> {
    let sides = text.split_once(['x', 'X', ',']);
    let grid = sides.and_then(|(rows, columns)| rows.trim().parse().ok().zip(columns.trim().parse().ok()));
    grid.ok_or("expected rows and columns, such as 2x3")
}

const ROUNDING_LEVEL: f64 = 64.0 * f64::EPSILON;

/// Column-major, and empty where another rank owns it. A finished tile is shared with its send.
type Tile = Arc<[f64]>;
/// A panel tile: a local tile, or a view of its owner's.
type PanelTile = (Tile, SharedView<f64>);

/// This rank's part of the lower triangle.
struct Matrix {
    size: usize,
    tile: usize,
    grid: BlockCyclic,
    /// By row, then by column up to the diagonal.
    tiles: Vec<Vec<Tile>>,
}

impl Matrix {
    fn factorise(&mut self, comm: &mut Communicator) -> Result<()> {
        let count = self.tiles.len();
        let mut panel_requests = self.start_panel(comm, 0)?;
        for k in 1..count {
            let panel =
                panel_requests.into_iter().map(|request| Ok(request.wait()?)).collect::<Result<Vec<_>>>()?;
            // Lookahead: start the next panel first, so that its transfer overlaps the other updates.
            self.update_column(k, &panel);
            panel_requests = self.start_panel(comm, k)?;
            for column in k + 1..count {
                self.update_column(column, &panel[column - k..]);
                shmcoll::test_all(&mut panel_requests)?;
            }
        }
        Ok(())
    }

    /// Factorises column `k`, and starts sending each tile below the diagonal to the ranks that need it.
    fn start_panel(&mut self, comm: &mut Communicator, k: usize) -> Result<Vec<Request<'static, PanelTile>>> {
        let (count, width, grid) = (self.tiles.len(), self.extent(k), self.grid);
        self.get_local_tile(k, k).map_or(Ok(()), factorise_tile)?;
        let local = self.tiles[k][k].clone();
        let (_, view) =
            comm.multicast_tile_view(&local, (k, k), [TileRange::column(k + 1..count, k)], &grid)?;
        let diagonal = (local, view);

        let start = |row| {
            if let Some(tile) = self.get_local_tile(row, k) {
                solve_lower_triangular_in_place(view_tile(&diagonal, width), tile.transpose_mut(), Par::Seq);
            }
            let consumers = [TileRange::row(row, k + 1..row), TileRange::column(row..count, row)];
            let route = comm.route_tile((row, k), consumers, &grid)?;
            Ok(comm.start(route.borrowing(self.tiles[row][k].clone()))?)
        };
        (k + 1..count).map(start).collect()
    }

    /// Subtracts a panel's products from a column. `panel` starts at the row of that column's diagonal.
    fn update_column(&mut self, column: usize, panel: &[PanelTile]) {
        use BlockStructure::{Rectangular, TriangularLower};
        for (row, left) in (column..).zip(panel) {
            let Some(tile) = self.get_local_tile(row, column) else { continue };
            let (left, right) =
                (view_tile(left, tile.nrows()), view_tile(&panel[0], tile.ncols()).transpose());
            let part = if row == column { TriangularLower } else { Rectangular };
            triangular::matmul(tile, part, Accum::Add, left, Rectangular, right, Rectangular, -1.0, Par::Seq);
        }
    }

    fn random(size: usize, tile: usize, grid: BlockCyclic, rank: usize) -> Self {
        let mut matrix = Self { size, tile, grid, tiles: Vec::new() };
        let make_tile = |row: usize, column: usize| {
            let height = matrix.extent(row);
            let len = if grid.owner(row, column) == rank { height * matrix.extent(column) } else { 0 };
            (0..len)
                .map(|index| {
                    generate_entry(size, row * tile + index % height, column * tile + index / height)
                })
                .collect()
        };
        let rows =
            (0..size.div_ceil(tile)).map(|row| (0..=row).map(|column| make_tile(row, column)).collect());
        matrix.tiles = rows.collect();
        matrix
    }

    /// The rows in a row of tiles, or the columns in a column of them.
    fn extent(&self, index: usize) -> usize {
        self.tile.min(self.size - index * self.tile)
    }

    fn get_local_tile(&mut self, row: usize, column: usize) -> Option<MatMut<'_, f64>> {
        let (height, width, tile) = (self.extent(row), self.extent(column), &mut self.tiles[row][column]);
        (!tile.is_empty()).then(|| MatMut::from_column_major_slice_mut(Arc::make_mut(tile), height, width))
    }

    /// Calls `add(sums, row, column, value)` for each element of the lower triangle, and allreduces `sums`.
    fn sum(&self, comm: &mut Communicator, add: impl Fn(&mut [f64], usize, usize, f64)) -> Result<Vec<f64>> {
        let mut sums = vec![0.0; self.size];
        for (row, tiles) in self.tiles.iter().enumerate() {
            for (column, tile) in tiles.iter().enumerate() {
                for (j, values) in (column * self.tile..).zip(tile.chunks(self.extent(row))) {
                    let lower = (row * self.tile..).zip(values).filter(|&(i, _)| i >= j);
                    lower.for_each(|(i, &value)| add(&mut sums, i, j, value));
                }
            }
        }
        comm.allreduce(InPlace, &mut sums, ReduceOp::Sum).map(|()| sums)
    }
}

fn view_tile((local, view): &PanelTile, height: usize) -> MatRef<'_, f64> {
    let elements = if local.is_empty() { &view[..] } else { &local[..] };
    MatRef::from_column_major_slice(elements, height, elements.len() / height)
}

fn factorise_tile(tile: MatMut<f64>) -> Result<()> {
    let mut scratch =
        MemBuffer::new(cholesky_in_place_scratch::<f64>(tile.nrows(), Par::Seq, Default::default()));
    cholesky_in_place(tile, Default::default(), Par::Seq, MemStack::new(&mut scratch), Default::default())
        .map(drop)
        .map_err(|_| Error::new(ErrorKind::InvalidArgument, "the matrix is not positive definite"))
}

/// A pseudorandom number between -0.5 and 0.5.
fn generate_random(seed: usize) -> f64 {
    let mix = |bits: u64| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(seed as u64 + 1)) as f64 / u64::MAX as f64 - 0.5
}

/// A dominant diagonal makes the matrix positive definite.
fn generate_entry(size: usize, row: usize, column: usize) -> f64 {
    generate_random(row * size + column) + if row == column { size as f64 } else { 0.0 }
}

/// Returns `|Ax - LL'x| / |Ax|` for a random `x`, and the factorisation time in seconds.
fn measure_factorisation(
    comm: &mut Communicator,
    size: usize,
    tile: usize,
    grid: BlockCyclic,
) -> Result<(f64, f64)> {
    let mut matrix = Matrix::random(size, tile, grid, comm.rank());
    let x: Vec<f64> = (0..size).map(|index| generate_random(size * size + index)).collect();
    let expected = matrix.sum(comm, |sums, row, column, value| {
        sums[row] += value * x[column];
        if row != column {
            sums[column] += value * x[row];
        }
    })?;

    comm.barrier()?;
    let start = Instant::now();
    matrix.factorise(comm)?;
    comm.barrier()?;
    let seconds = start.elapsed().as_secs_f64();

    let intermediate = matrix.sum(comm, |sums, row, column, value| sums[column] += value * x[row])?;
    let actual = matrix.sum(comm, |sums, row, column, value| sums[row] += value * intermediate[column])?;
    let error: f64 = expected.iter().zip(&actual).map(|(a, b)| (a - b).powi(2)).sum();
    Ok(((error / expected.iter().map(|a| a * a).sum::<f64>()).sqrt(), seconds))
}

fn run(mut comm: Communicator, &Arguments { size, tile, grid, .. }: &Arguments) -> Result<()> {
    let ranks = comm.size();
    let default_rows = (1..=ranks.isqrt()).rfind(|&rows| ranks.is_multiple_of(rows)).unwrap_or(1);
    let (rows, columns) = grid.unwrap_or((default_rows, ranks / default_rows));
    let invalid_argument = |message| Err(Error::new(ErrorKind::InvalidArgument, message));
    if rows.checked_mul(columns) != Some(ranks) {
        return invalid_argument(format!("a {rows}x{columns} grid does not have {ranks} ranks"));
    }
    if size.div_ceil(tile) > 1024 {
        return invalid_argument(format!("a size of {size} needs tiles of at least {}", size.div_ceil(1024)));
    }
    let (residual, seconds) = measure_factorisation(&mut comm, size, tile, BlockCyclic::new(rows, columns)?)?;
    if comm.rank() == 0 {
        let speed = (size as f64).powi(3) / 3e9 / seconds;
        println!("size {size}, tile {tile}, grid {rows}x{columns}");
        println!("residual {residual:.1e}, {seconds:.3} s, {speed:.1} GFLOP/s");
    }
    if residual < ROUNDING_LEVEL {
        Ok(())
    } else {
        invalid_argument("the residual is above rounding level".into())
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match arguments.ranks {
        None => Communicator::from_env().and_then(|comm| run(comm, &arguments)),
        Some(ranks) => shmcoll::spawn(ranks, |comm| run(comm, &arguments))
            .and_then(|outcomes| outcomes.into_iter().try_for_each(Result::flatten)),
    };
    outcome
        .inspect_err(|error| eprintln!("cholesky: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
fn the_residual_is_at_rounding_level_on_every_grid() {
    shmcoll::testing::isolate(|| {
        for ranks in 1..=6usize {
            shmcoll::testing::ranks(ranks, |mut comm| {
                for rows in (1..=ranks).filter(|&rows| ranks.is_multiple_of(rows)) {
                    let grid = BlockCyclic::new(rows, ranks / rows).unwrap();
                    // The last tiles are large enough that their sends wait to be matched.
                    for (size, tile) in [(1, 8), (7, 1), (64, 16), (101, 12), (257, 64), (801, 384)] {
                        let (residual, _) = measure_factorisation(&mut comm, size, tile, grid).unwrap();
                        assert!(residual < ROUNDING_LEVEL, "{residual:e}: {size} by {tile} on {grid:?}");
                    }
                }
            });
        }
    });
}
