//! The memory of a PyTorch tensor, found through its public attributes.
//!
//! That takes a tenth of the time of `__dlpack__`, and supports bfloat16 and parameters too.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use shmcoll::DataType::{self, *};

use crate::element::Element;
use crate::error::{LayoutError, invalid_argument};
use crate::extent::{Extent, Owners};

/// The most common come first.
const TYPES: [(&str, DataType); 14] = [
    ("float32", F32),
    ("bfloat16", BF16),
    ("int64", I64),
    ("float64", F64),
    ("float16", F16),
    ("uint8", U8),
    ("int32", I32),
    ("int16", I16),
    ("int8", I8),
    ("uint16", U16),
    ("uint32", U32),
    ("uint64", U64),
    ("complex64", ComplexF32),
    ("complex128", ComplexF64),
];

struct Torch {
    tensor: Py<PyAny>,
    elements: Vec<(Py<PyAny>, Element)>,
}

/// PyTorch's types, if the program has imported it.
fn get_torch(py: Python<'_>) -> PyResult<Option<&Torch>> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    static MODULES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if TORCH.get(py).is_none() && !MODULES.import(py, "sys", "modules")?.contains(intern!(py, "torch"))? {
        return Ok(None);
    }
    let load = || {
        let torch = py.import("torch")?;
        let named = TYPES
            .map(|(name, data)| (name, Element::of(data)))
            .into_iter()
            .chain([("bool", Element::BOOLEAN)]);
        let elements =
            named.filter_map(|(name, element)| Some((torch.getattr(name).ok()?.unbind(), element)));
        Ok(Torch { tensor: torch.getattr("Tensor")?.unbind(), elements: elements.collect() })
    };
    TORCH.get_or_try_init(py, load).map(Some)
}

/// The advice includes the copy back even where this rank only reads, since other ranks run the same code.
#[cold]
fn layout_error(problem: &str) -> PyErr {
    LayoutError::new_err(format!(
        "{problem}; set buffer = tensor.clone(memory_format=torch.contiguous_format), pass buffer, \
         and after a call that writes it, copy back with tensor.copy_(buffer)"
    ))
}

/// As [`crate::array::get_contiguous_extent`], if `object` is a tensor.
pub fn try_get_extent(
    object: &Bound<'_, PyAny>,
    retains_arguments: bool,
    owners: &mut Owners,
) -> PyResult<Option<(Extent, Element)>> {
    let py = object.py();
    let Some(torch) = get_torch(py)? else { return Ok(None) };
    if !object.is_instance(torch.tensor.bind(py))? {
        return Ok(None);
    }
    let call_predicate = |method| object.call_method0(method)?.is_truthy();
    if !object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Err(invalid_argument(format!(
            "the tensor is on {}, not on the CPU",
            object.getattr("device")?
        )));
    }
    if !call_predicate(intern!(py, "is_contiguous")).unwrap_or(false) {
        return Err(match object.getattr("layout")?.to_string().as_str() {
            "torch.strided" => layout_error("the tensor is not contiguous"),
            layout => invalid_argument(format!("only dense tensors can be sent, not {layout}")),
        });
    }
    let dtype = object.getattr(intern!(py, "dtype"))?;
    let element = match torch.elements.iter().find(|(known, _)| known.is(&dtype)) {
        Some(&(_, element)) => element,
        // Without its prefix, the name is the one that NumPy's extensions give the same type.
        None => Element::named(
            dtype.getattr("itemsize")?.extract()?,
            dtype.str()?.to_str()?.trim_start_matches("torch."),
        )?,
    };
    let start = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let len = object.getattr(intern!(py, "nbytes"))?.extract()?;
    // A subclass that only wraps other tensors gives its offset from null as its address.
    let offset: usize = match object.is_exact_instance(torch.tensor.bind(py)) {
        true => 0,
        false => object.call_method0(intern!(py, "storage_offset"))?.extract()?,
    };
    if start == element.data.size() * offset && len > 0 {
        return match object.get_type().name()?.to_str()? {
            // What a functional collective returns wraps a tensor that may still be being filled.
            "AsyncCollectiveTensor" => {
                try_get_extent(&object.call_method0("wait")?, retains_arguments, owners)
            }
            name => Err(invalid_argument(format!("a {name} has no memory of its own"))),
        };
    }
    // The imaginary part of a conjugate is negated lazily. It is contiguous only with one element.
    let conjugated =
        matches!(element.data, ComplexF32 | ComplexF64) && call_predicate(intern!(py, "is_conj"))?;
    if conjugated || len == element.data.size() && call_predicate(intern!(py, "is_neg"))? {
        return Err(layout_error("the tensor has a lazy negation or conjugation"));
    }
    if retains_arguments {
        // An assignment to `tensor.data` would free it.
        owners.push(object.call_method0(intern!(py, "untyped_storage"))?.unbind());
    }
    Ok(Some((Extent { start, len }, element)))
}
