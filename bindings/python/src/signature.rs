//! Binding the arguments of a collective to its parameters.
//!
//! PyO3 would raise its `TypeError` before the method runs, and the other ranks would wait for the call.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::error::SignatureError;

/// The `N` parameters of a method, without `self`.
pub struct Signature<const N: usize> {
    names: [&'static str; N],
    required: [bool; N],
    positional_count: usize,
}

impl<const N: usize> Signature<N> {
    /// Reads a text signature such as `($self, send, op='sum', *, counts)`.
    pub fn parse(text: &'static str) -> Self {
        let mut parameters: Vec<_> = text.trim_matches(['(', ')']).split(", ").skip(1).collect();
        let positional_count = parameters.iter().position(|&parameter| parameter == "*").unwrap_or(N);
        parameters.retain(|&parameter| parameter != "*");
        let parameters: [&str; N] = parameters.try_into().expect("the signature lists each parameter");
        Self {
            names: parameters.map(|parameter| parameter.split_once('=').map_or(parameter, |(name, _)| name)),
            required: parameters.map(|parameter| !parameter.contains('=')),
            positional_count,
        }
    }

    /// The argument of each parameter, unless it is omitted or None.
    #[inline]
    pub fn bind<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<[Option<Bound<'py, PyAny>>; N]> {
        let (count, limit) = (args.len(), self.positional_count);
        if count > limit {
            return Err(SignatureError::new_err(format!(
                "takes at most {limit} positional arguments, but got {count}"
            )));
        }
        let mut values = [const { None }; N];
        for (value, argument) in values.iter_mut().zip(args) {
            *value = Some(argument);
        }
        for (keyword, argument) in kwargs.into_iter().flatten() {
            let keyword = keyword.cast::<PyString>()?.to_str()?;
            let index = self.names.iter().position(|&name| name == keyword);
            let index = index.ok_or_else(|| argument_error("got an unexpected keyword argument", keyword))?;
            if values[index].replace(argument).is_some() {
                return Err(argument_error("got multiple values for argument", keyword));
            }
        }
        match (count..N).find(|&index| self.required[index] && values[index].is_none()) {
            Some(index) => Err(argument_error("missing required argument", self.names[index])),
            None => Ok(values.map(|value| value.filter(|value| !value.is_none()))),
        }
    }
}

#[cold]
fn argument_error(problem: &str, name: &str) -> PyErr {
    SignatureError::new_err(format!("{problem} '{name}'"))
}

/// Defines methods of `Communicator` that fail it when their arguments do not fit their signature.
///
/// A body gets the bound communicator, the GIL token, and an `Argument` for each parameter of the signature.
macro_rules! collective_methods {
    ($(
        $(#[doc = $doc:literal])*
        #[signature = $signature:literal]
        fn $name:ident($comm:ident, $py:ident $(, $parameter:ident)*) -> $output:ty $body:block
    )*) => {
        #[pymethods]
        impl Communicator {$(
            $(#[doc = $doc])*
            #[pyo3(signature = (*args, **kwargs), text_signature = $signature)]
            fn $name<'py>(
                this: &Bound<'py, Self>,
                args: &Bound<'py, pyo3::types::PyTuple>,
                kwargs: Option<&Bound<'py, pyo3::types::PyDict>>,
            ) -> $output {
                use std::sync::LazyLock;
                use $crate::signature::Signature;
                const COUNT: usize = <[&str]>::len(&[$(stringify!($parameter)),*]);
                static SIGNATURE: LazyLock<Signature<COUNT>> = LazyLock::new(|| Signature::parse($signature));
                let ($comm, $py) = (this, this.py());
                let [$($parameter),*] =
                    SIGNATURE.bind(args, kwargs).map_err(|cause| this.get().reject_argument($py, stringify!($name), cause))?;
                $(let $parameter = $parameter.as_ref();)*
                $body
            }
        )*}
    };
}
pub(crate) use collective_methods;
