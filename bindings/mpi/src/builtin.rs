//! The shmcoll reducers for predefined MPI operations on predefined types.

use std::cell::Cell;

use shmcoll::DataType;
use shmcoll::raw::Reducer;

use crate::error::{CallError, CallResult, Reason};
use crate::host::Handle;
use crate::layer::Layer;
use crate::predefined::Class;

/// A predefined operation on a predefined type, with shmcoll's reducer for it, if any.
#[derive(Clone, Copy)]
pub struct Builtin {
    /// The datatype and operation handles. Unlike user-defined handles, they are never reused.
    keys: (usize, usize),
    pub element: DataType,
    pub size: usize,
    pub padded: bool,
    pub reducer: Option<Reducer>,
}

impl Builtin {
    #[inline(never)]
    fn find(layer: &Layer, keys: (usize, usize)) -> CallResult<Option<Self>> {
        let Some(op) = layer.predefined.find_operation(keys.1) else { return Ok(None) };
        let pair = layer
            .predefined
            .find_datatype(keys.0)
            .zip(op)
            .filter(|(type_info, op)| type_info.class.supports(*op));
        let (type_info, op) = pair.ok_or(CallError::Fallback(Reason::Operation))?;
        let reducer = match type_info.element {
            DataType::Opaque(_) => None,
            element => Some(Reducer::builtin(element, op)?),
        };
        Ok(Some(Self {
            keys,
            element: type_info.element,
            size: type_info.size as usize,
            padded: type_info.class == Class::PaddedPair,
            reducer,
        }))
    }
}

/// The result of the last lookup, which the next reduction is likely to repeat.
#[derive(Default)]
pub struct BuiltinCache(Cell<Option<Builtin>>);

impl BuiltinCache {
    /// Returns `None` for a user-defined operation.
    #[inline(always)]
    pub fn find(&self, layer: &Layer, datatype: Handle, operation: Handle) -> CallResult<Option<Builtin>> {
        let keys = (layer.abi.key(datatype), layer.abi.key(operation));
        if self.0.get().is_none_or(|last| last.keys != keys) {
            self.0.set(Builtin::find(layer, keys)?);
        }
        Ok(self.0.get())
    }
}
