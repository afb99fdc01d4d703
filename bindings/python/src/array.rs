//! The memory and element type of a Python array.

use std::ffi::c_int;

use numpy::npyffi::{NPY_ARRAY_C_CONTIGUOUS, NPY_ARRAY_WRITEABLE};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use shmcoll::{DataType, Layout};

use crate::element::Element;
use crate::error::{LayoutError, invalid_argument};
use crate::extent::{Extent, Owners};
use crate::tensor;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// The memory of a contiguous array. It belongs to `object`, or to what this adds to `owners`.
/// With `retains_arguments`, `owners` alone keeps it alive.
#[inline(always)]
pub fn get_contiguous_extent(
    object: &Bound<'_, PyAny>,
    access: Access,
    retains_arguments: bool,
    owners: &mut Owners,
) -> PyResult<(Extent, Element)> {
    if retains_arguments {
        owners.push(object.clone().unbind());
    }
    match object.cast_exact::<PyUntypedArray>() {
        Ok(array) => get_ndarray_extent(array, access),
        Err(_) => get_other_extent(object, access, retains_arguments, owners),
    }
}

#[inline(never)]
fn get_other_extent(
    object: &Bound<'_, PyAny>,
    access: Access,
    retains_arguments: bool,
    owners: &mut Owners,
) -> PyResult<(Extent, Element)> {
    // Of the subclasses of ndarray, only masked arrays need the checks of `as_ndarray`.
    if let Ok(array) = object.cast::<PyUntypedArray>()
        && !array.hasattr(intern!(object.py(), "_mask"))?
    {
        return get_ndarray_extent(array, access);
    }
    match tensor::try_get_extent(object, retains_arguments, owners)? {
        Some(found) => Ok(found),
        None => get_ndarray_extent(&as_ndarray(object, access, retains_arguments, owners)?, access),
    }
}

/// An ndarray over the memory of `object`, kept in `owners`.
fn as_ndarray<'py>(
    object: &Bound<'py, PyAny>,
    access: Access,
    retains_arguments: bool,
    owners: &mut Owners,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let array = object
        .py()
        .import("shmcoll._arrays")?
        .call_method1("as_ndarray", (object, access == Access::Write, retains_arguments))?;
    owners.push(array.clone().unbind());
    Ok(array.cast_into()?)
}

#[inline(always)]
fn get_ndarray_extent(array: &Bound<'_, PyUntypedArray>, access: Access) -> PyResult<(Extent, Element)> {
    let (start, flags, element) = read_header(array, access)?;
    if flags & NPY_ARRAY_C_CONTIGUOUS == 0 {
        return Err(non_contiguous_error(array));
    }
    Ok((Extent { start, len: array.len() * element.data.size() }, element))
}

#[inline(always)]
fn read_header(array: &Bound<'_, PyUntypedArray>, access: Access) -> PyResult<(usize, c_int, Element)> {
    use DataType::*;
    // SAFETY: a live ndarray always has a descriptor, and neither changes while we hold the GIL.
    let (fields, descriptor) = unsafe {
        let fields = &(*array.as_array_ptr()).fields;
        (fields, &(*fields.descr).fields)
    };
    if access == Access::Write && fields.flags & NPY_ARRAY_WRITEABLE == 0 {
        return Err(invalid_argument("the output array is read-only"));
    }
    // NumPy's type numbers are part of its ABI. `long` has 64 bits wherever the library runs.
    let element = match descriptor.type_num {
        _ if !matches!(descriptor.byteorder as u8, b'=' | b'|') => resolve_dtype(&array.dtype())?,
        0 => Element::BOOLEAN,
        number @ 1..=12 => {
            Element::of([I8, U8, I16, U16, I32, U32, I64, U64, I64, U64, F32, F64][number as usize - 1])
        }
        14 => Element::of(ComplexF32),
        15 => Element::of(ComplexF64),
        23 => Element::of(F16),
        _ => resolve_dtype(&array.dtype())?,
    };
    Ok((fields.data.expose_provenance(), fields.flags, element))
}

/// The element for a dtype that its type number does not identify.
#[cold]
pub fn resolve_dtype(dtype: &Bound<'_, PyArrayDescr>) -> PyResult<Element> {
    use DataType::*;
    let name: String =
        dtype.py().import("shmcoll._arrays")?.call_method1("get_element_name", (dtype,))?.extract()?;
    let known = [
        I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, ComplexF32, ComplexF64, F32Loc, F64Loc,
        I16Loc, I32Loc, I64Loc,
    ];
    match known.into_iter().find(|data| data.to_string() == name) {
        Some(data) => Ok(Element::of(data)),
        None => Element::named(dtype.itemsize(), &name),
    }
}

/// The advice includes the copy back even where this rank only reads, since other ranks run the same code.
#[cold]
fn non_contiguous_error(array: &Bound<'_, PyUntypedArray>) -> PyErr {
    let problem = match array.is_fortran_contiguous() {
        true => "is in Fortran order; pass array.T on every rank, or",
        false => "is not contiguous;",
    };
    LayoutError::new_err(format!(
        "the array {problem} set buffer = array.copy(), pass buffer, and after a call that writes it, \
         copy back with array[...] = buffer"
    ))
}

/// A non-contiguous array: its address range and its strides.
pub struct StridedView {
    pub extent: Extent,
    pub element: Element,
    /// Length and stride in elements, outermost first, with adjoining axes merged.
    axes: Vec<(usize, usize)>,
}

impl StridedView {
    pub fn from_object(
        object: &Bound<'_, PyAny>,
        access: Access,
        retains_arguments: bool,
        owners: &mut Owners,
    ) -> PyResult<Self> {
        let array = as_ndarray(object, access, retains_arguments, owners)?;
        let (start, _, element) = read_header(&array, access)?;
        if array.is_empty() {
            return Ok(Self { extent: Extent::EMPTY, element, axes: vec![(0, 1)] });
        }
        let size = element.data.size().max(1);
        let mut axes = vec![(1, 1)];
        for (&len, &stride) in array.shape().iter().zip(array.strides()).rev().filter(|&(&len, _)| len > 1) {
            if stride < 0 || !(stride as usize).is_multiple_of(size) {
                return Err(LayoutError::new_err(
                    "a view's strides must be non-negative multiples of the element size",
                ));
            }
            match (axes[0], stride as usize / size) {
                ((inner, step), stride) if inner * step == stride => axes[0].0 *= len,
                (_, stride) => axes.insert(0, (len, stride)),
            }
        }
        let last: usize = axes.iter().map(|(len, stride)| (len - 1) * stride).sum();
        Ok(Self { extent: Extent { start, len: (last + 1) * size }, element, axes })
    }

    /// Its elements in C order, with the first at `offset`.
    pub fn layout(&self, offset: usize) -> Layout {
        match self.axes[..] {
            [] => unreachable!("the innermost axis always exists"),
            [(run, _)] => Layout::contiguous(offset, run),
            [(count, stride), (run, _)] => Layout::strided(offset, run, count, stride),
            [ref outer @ .., (run, _)] => {
                let starts = outer.iter().fold(vec![offset], |starts, &(len, stride)| {
                    starts
                        .iter()
                        .flat_map(|start| (0..len).map(move |index| start + index * stride))
                        .collect()
                });
                Layout::blocks(starts.into_iter().map(|start| (start, run)))
            }
        }
    }
}
