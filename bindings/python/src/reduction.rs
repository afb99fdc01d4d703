//! Reductions by name.

use pyo3::prelude::*;
use pyo3::types::PyString;
use shmcoll::ReduceOp::{self, *};
use shmcoll::raw::Reducer;

use crate::element::Element;
use crate::error::invalid_argument;

/// The first name of each is the one in the manual. The others are MPI's, NumPy's and PyTorch's.
const NAMES: [(&[&str], ReduceOp); 13] = [
    (&["sum", "add"], Sum),
    (&["max", "maximum"], Max),
    (&["min", "minimum"], Min),
    (&["avg", "average", "mean"], Average),
    (&["prod", "product", "multiply"], Product),
    (&["land", "logicaland"], LogicalAnd),
    (&["lor", "logicalor"], LogicalOr),
    (&["lxor", "logicalxor"], LogicalXor),
    (&["band", "bitand", "bitwiseand"], BitAnd),
    (&["bor", "bitor", "bitwiseor"], BitOr),
    (&["bxor", "bitxor", "bitwisexor"], BitXor),
    (&["minloc"], MinLoc),
    (&["maxloc"], MaxLoc),
];

/// The reduction named `op`, or else the sum.
#[inline]
pub fn get_reducer(op: Option<&Bound<'_, PyAny>>, element: Element) -> PyResult<Reducer> {
    let op = match (op.map_or(Ok(Sum), parse)?, element.boolean) {
        (Sum, true) => LogicalOr,
        (Product, true) => LogicalAnd,
        (Average, true) => return Err(invalid_argument("average is not defined for bool")),
        (op, _) => op,
    };
    Reducer::builtin(element.data, op).map_err(|error| invalid_argument(error.to_string()))
}

fn parse(op: &Bound<'_, PyAny>) -> PyResult<ReduceOp> {
    let text = op.cast::<PyString>().map_or(Ok(""), |text| text.to_str())?;
    let exact_match = NAMES.iter().find(|(names, _)| names[0] == text);
    let found = exact_match.or_else(|| {
        let normalized = text.replace(['-', '_', ' '], "").to_lowercase();
        NAMES.iter().find(|(names, _)| names.contains(&normalized.as_str()))
    });
    found.map(|&(_, op)| op).ok_or_else(|| {
        invalid_argument(format!(
            "unknown operation {op:?}; choose from {}",
            NAMES.map(|(names, _)| names[0]).join(", ")
        ))
    })
}
