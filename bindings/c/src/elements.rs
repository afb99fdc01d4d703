//! Element types, and the operations that combine elements.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shmcoll::raw::Reducer;
use shmcoll::{DataType, ReduceOp, Result};

use crate::errors::{Code, catch_errors, invalid_argument, require_non_null};

/// The type of a buffer's elements: one of `SHMCOLL_U8` and the like, or `SHMCOLL_RECORD(bytes)`.
pub type Type = i64;

pub const SHMCOLL_U8: Type = 1;
pub const SHMCOLL_I8: Type = 2;
pub const SHMCOLL_U16: Type = 3;
pub const SHMCOLL_I16: Type = 4;
pub const SHMCOLL_U32: Type = 5;
pub const SHMCOLL_I32: Type = 6;
pub const SHMCOLL_U64: Type = 7;
pub const SHMCOLL_I64: Type = 8;
pub const SHMCOLL_U128: Type = 9;
pub const SHMCOLL_I128: Type = 10;
pub const SHMCOLL_F16: Type = 11;
pub const SHMCOLL_BF16: Type = 12;
pub const SHMCOLL_F32: Type = 13;
pub const SHMCOLL_F64: Type = 14;
pub const SHMCOLL_COMPLEX_F32: Type = 15;
pub const SHMCOLL_COMPLEX_F64: Type = 16;
/// This and the next four are `struct { T value; int index; }`, for minloc and maxloc.
pub const SHMCOLL_F32_LOC: Type = 17;
pub const SHMCOLL_F64_LOC: Type = 18;
pub const SHMCOLL_I16_LOC: Type = 19;
pub const SHMCOLL_I32_LOC: Type = 20;
pub const SHMCOLL_I64_LOC: Type = 21;

#[inline]
pub fn parse_data_type(code: Type) -> Result<DataType> {
    Ok(match code {
        SHMCOLL_U8 => DataType::U8,
        SHMCOLL_I8 => DataType::I8,
        SHMCOLL_U16 => DataType::U16,
        SHMCOLL_I16 => DataType::I16,
        SHMCOLL_U32 => DataType::U32,
        SHMCOLL_I32 => DataType::I32,
        SHMCOLL_U64 => DataType::U64,
        SHMCOLL_I64 => DataType::I64,
        SHMCOLL_U128 => DataType::U128,
        SHMCOLL_I128 => DataType::I128,
        SHMCOLL_F16 => DataType::F16,
        SHMCOLL_BF16 => DataType::BF16,
        SHMCOLL_F32 => DataType::F32,
        SHMCOLL_F64 => DataType::F64,
        SHMCOLL_COMPLEX_F32 => DataType::ComplexF32,
        SHMCOLL_COMPLEX_F64 => DataType::ComplexF64,
        SHMCOLL_F32_LOC => DataType::F32Loc,
        SHMCOLL_F64_LOC => DataType::F64Loc,
        SHMCOLL_I16_LOC => DataType::I16Loc,
        SHMCOLL_I32_LOC => DataType::I32Loc,
        SHMCOLL_I64_LOC => DataType::I64Loc,
        -0xffff_ffff..=-1 => DataType::Opaque(-code as u32),
        _ => {
            return Err(invalid_argument(format!(
                "invalid type {code}: expected a built-in type or a record of 1 byte to under 4 GiB"
            )));
        }
    })
}

/// How elements are combined: one of `SHMCOLL_SUM` and the like, or from `shmcoll_op_new`.
pub type Operation = u64;

// Disjoint from the type codes, so that swapping the two arguments is an error.
pub const SHMCOLL_SUM: Operation = 101;
pub const SHMCOLL_PRODUCT: Operation = 102;
pub const SHMCOLL_MIN: Operation = 103;
pub const SHMCOLL_MAX: Operation = 104;
pub const SHMCOLL_AVERAGE: Operation = 105;
pub const SHMCOLL_LOGICAL_AND: Operation = 106;
pub const SHMCOLL_LOGICAL_OR: Operation = 107;
pub const SHMCOLL_LOGICAL_XOR: Operation = 108;
pub const SHMCOLL_BIT_AND: Operation = 109;
pub const SHMCOLL_BIT_OR: Operation = 110;
pub const SHMCOLL_BIT_XOR: Operation = 111;
pub const SHMCOLL_MINLOC: Operation = 112;
pub const SHMCOLL_MAXLOC: Operation = 113;

/// Sets `out[i] = left[i] op right[i]` for `count` elements. `left` comes from the lower ranks, and
/// `out` may be `left` or `right`. It runs on any thread that is inside the library, and must not call it.
pub type Combine = Option<
    unsafe extern "C" fn(
        left: *const c_void,
        right: *const c_void,
        out: *mut c_void,
        count: usize,
        context: *mut c_void,
    ),
>;

/// The user's context pointer for a callback.
#[derive(Clone, Copy)]
pub struct Context(pub *mut c_void);

// SAFETY: the header says that callbacks run on any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

pub struct UserOperation {
    combine: unsafe extern "C" fn(*const c_void, *const c_void, *mut c_void, usize, *mut c_void),
    context: Context,
    element: DataType,
}

fn lock_user_operations() -> MutexGuard<'static, BTreeMap<Operation, Arc<UserOperation>>> {
    static OPERATIONS: Mutex<BTreeMap<Operation, Arc<UserOperation>>> = Mutex::new(BTreeMap::new());
    OPERATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Creates an operation on elements of `type`. It must be associative, but need not be commutative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_op_new(
    combine: Combine,
    context: *mut c_void,
    r#type: Type,
    op: Option<&mut MaybeUninit<Operation>>,
) -> Code {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1000);
    catch_errors(|| {
        let (combine, element) = (require_non_null(combine, "combine")?, parse_data_type(r#type)?);
        let op = *require_non_null(op, "op")?.write(NEXT_ID.fetch_add(1, Relaxed));
        lock_user_operations()
            .insert(op, Arc::new(UserOperation { combine, context: Context(context), element }));
        Ok(())
    })
}

/// Frees an operation. Requests that use it stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_op_free(op: Operation) -> Code {
    catch_errors(|| {
        lock_user_operations()
            .remove(&op)
            .map(drop)
            .ok_or_else(|| invalid_argument(format!("op {op} is not a user-defined operation")))
    })
}

/// The reducer for `op`. It is valid for as long as `retained` is.
#[inline]
pub fn get_reducer(
    op: Operation,
    element: DataType,
    retained: &mut Option<Arc<UserOperation>>,
) -> Result<Reducer> {
    let builtin = match op {
        SHMCOLL_SUM => ReduceOp::Sum,
        SHMCOLL_PRODUCT => ReduceOp::Product,
        SHMCOLL_MIN => ReduceOp::Min,
        SHMCOLL_MAX => ReduceOp::Max,
        SHMCOLL_AVERAGE => ReduceOp::Average,
        SHMCOLL_LOGICAL_AND => ReduceOp::LogicalAnd,
        SHMCOLL_LOGICAL_OR => ReduceOp::LogicalOr,
        SHMCOLL_LOGICAL_XOR => ReduceOp::LogicalXor,
        SHMCOLL_BIT_AND => ReduceOp::BitAnd,
        SHMCOLL_BIT_OR => ReduceOp::BitOr,
        SHMCOLL_BIT_XOR => ReduceOp::BitXor,
        SHMCOLL_MINLOC => ReduceOp::MinLoc,
        SHMCOLL_MAXLOC => ReduceOp::MaxLoc,
        _ => {
            let user = lock_user_operations().get(&op).cloned();
            let user =
                retained.insert(user.ok_or_else(|| invalid_argument(format!("invalid operation: {op}")))?);
            if user.element != element {
                return Err(invalid_argument(format!(
                    "operation {op} is for {}, not for {element}",
                    user.element
                )));
            }
            // SAFETY: `retained` holds the context, which has the type that `call_user_operation` expects.
            return Ok(unsafe { Reducer::custom(element, Arc::as_ptr(user).cast(), call_user_operation) });
        }
    };
    Reducer::builtin(element, builtin)
}

/// C cannot read unaligned elements, so those go through aligned copies.
unsafe fn call_user_operation(
    user: *const (),
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    count: usize,
) {
    // SAFETY: `reducer` made the context, and the library passes `count` elements at each pointer.
    unsafe {
        let UserOperation { combine, context, element } = *user.cast::<UserOperation>();
        let alignment = align_of::<u128>().min(1 << element.size().trailing_zeros());
        if (left.addr() | right.addr() | out.addr()).is_multiple_of(alignment) {
            return combine(left.cast(), right.cast(), out.cast(), count, context.0);
        }
        let bytes = count * element.size();
        let [mut left, right] = [left, right].map(|input| {
            let mut copy = vec![0u128; bytes.div_ceil(size_of::<u128>())];
            input.copy_to(copy.as_mut_ptr().cast(), bytes);
            copy
        });
        let result = left.as_mut_ptr().cast();
        combine(result, right.as_ptr().cast(), result, count, context.0);
        out.copy_from(result.cast(), bytes);
    }
}
