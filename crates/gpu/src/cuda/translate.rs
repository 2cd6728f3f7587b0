//! From a kernel's WGSL to CUDA C++, by way of naga's representation. It covers what the kernels use, and no more.
//!
//! A kernel becomes a struct, whose members are its bindings and private variables and whose methods are its functions.
//! Everything is inlined, so none of that is left in the machine code. Vectors are worked on a component at a time.

use std::fmt::Write;

use shohin_tiles::Layout;
use wgpu::naga::valid::{Capabilities, FunctionInfo, ValidationFlags, Validator};
use wgpu::naga::{
    AddressSpace, ArraySize, AtomicFunction, BinaryOperator, Block, Expression, Function, Handle, Literal,
    MathFunction, Module, Scalar, ScalarKind, Statement, Type, TypeInner, UnaryOperator, front,
};

use crate::Kernel;
use crate::device::BINDINGS;

const PRELUDE: &str = include_str!("prelude.cuh");

/// Functions whose bodies the prelude replaces, each under a condition.
const INTRINSICS: [(&str, &str, &str); 5] = [
    ("add_byte_products", "1", "return dp4a(a0, a1, a2);"),
    ("await_inputs", "1", "await_inputs();"),
    ("load_weights", "1", "return load_once(&weights_.v[(i32)a0]);"),
    ("prefetch_weights", "1", "prefetch(&weights_.v[a0]);"),
    ("warp_product", "defined(HAS_TENSOR_CORES)", "return warp_product(a0, a1, a2);"),
];

macro_rules! put {
    ($out:expr, $($format:tt)*) => { writeln!($out, $($format)*).expect("a string takes any text") };
}

/// The source of a kernel, whose entry point has its [name](Kernel::name).
pub fn translate(kernel: Kernel) -> String {
    let module = &front::wgsl::parse_str(&kernel.source()).expect("the kernel is valid");
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(module)
        .expect("the kernel is valid");
    let mut out = PRELUDE.to_owned();
    for (handle, ty) in module.types.iter() {
        if let TypeInner::Struct { members, .. } = &ty.inner {
            let fields = members
                .iter()
                .enumerate()
                .map(|(index, member)| format!("{} m{index};", type_name(module, member.ty)));
            put!(out, "struct {} {{ {} }};", type_name(module, handle), join(fields, " "));
        }
    }

    let (mut members, mut start) = (String::new(), String::new());
    for (_, global) in module.global_variables.iter() {
        let name = identifier(&global.name);
        let ty = type_name(module, global.ty);
        let place = if global.space == AddressSpace::WorkGroup {
            (&mut out, "__shared__ ")
        } else {
            (&mut members, "")
        };
        put!(place.0, "{}{ty} {name};", place.1);
        if let Some(resource) = &global.binding {
            put!(start, "k.{name}.v = (decltype(k.{name}.v))arguments.bindings[{}];", resource.binding);
        }
    }
    put!(
        out,
        "struct Arguments {{ void* bindings[{BINDINGS}]; Params_ params; }};\nstruct Kernel {{\n{members}"
    );
    let mut awaits_itself = false;
    for (handle, function) in module.functions.iter() {
        let mut writer = Writer { module, function, info: &info[handle], out: String::new() };
        writer.function();
        awaits_itself |= writer.out.contains(" await_inputs_();");
        out += &writer.out;
    }
    put!(
        out,
        "}};\nextern \"C\" __global__ void __launch_bounds__({}, {}) {}(const Arguments arguments) {{",
        kernel.threads(),
        resident_blocks(kernel),
        kernel.name()
    );
    put!(out, "Kernel k = {{}};\n{start}k.params_ = arguments.params;");
    put!(out, "k.thread_ = threadIdx.x;\nk.group_ = {{{{blockIdx.x, blockIdx.y, blockIdx.z}}}};");
    put!(out, "let_next_start();\n{}k.run_();\n}}", if awaits_itself { "" } else { "await_inputs();\n" });
    out
}

/// How many blocks must fit on a multiprocessor. This fixes each thread's register budget, which the compiler would
/// otherwise guess, causing spills.
fn resident_blocks(kernel: Kernel) -> usize {
    match kernel {
        // Unpacking five weights from a byte takes a few more registers.
        Kernel::FewRows(Layout::Base3, 1) => 4,
        Kernel::FewRows(layout, 1) if layout.bits() <= 2 => 5,
        Kernel::FewRows(_, ..=4) | Kernel::Attend | Kernel::Prepare => 3,
        _ => 1,
    }
}

/// Adds an underscore, so that a WGSL name cannot clash with the prelude or with a C++ keyword.
fn identifier(name: &Option<String>) -> String {
    format!("{}_", name.as_deref().expect("WGSL names everything"))
}

fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

fn type_name(module: &Module, ty: Handle<Type>) -> String {
    match &module.types[ty] {
        Type { name, inner: TypeInner::Struct { .. } } => identifier(name),
        Type { inner, .. } => unnamed_type(module, inner),
    }
}

fn unnamed_type(module: &Module, inner: &TypeInner) -> String {
    match *inner {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => scalar_name(scalar).to_owned(),
        TypeInner::Vector { size, scalar } => format!("Vector<{}, {}>", scalar_name(scalar), size as u8),
        TypeInner::Array { base, size: ArraySize::Constant(len), .. } => {
            format!("Array<{}, {len}>", type_name(module, base))
        }
        TypeInner::Array { base, .. } => format!("Slice<{}>", type_name(module, base)),
        ref other => unimplemented!("{other:?}"),
    }
}

fn scalar_name(scalar: Scalar) -> &'static str {
    match scalar.kind {
        ScalarKind::Sint | ScalarKind::AbstractInt => "i32",
        ScalarKind::Uint => "u32",
        ScalarKind::Float | ScalarKind::AbstractFloat => "f32",
        ScalarKind::Bool => "bool",
    }
}

fn literal(literal: Literal) -> String {
    match literal {
        Literal::F32(value) => format!("({value:e}f)"),
        Literal::U32(value) => format!("{value}u"),
        Literal::I32(value) => format!("({value})"),
        Literal::Bool(value) => value.to_string(),
        other => unimplemented!("{other:?}"),
    }
}

fn operator(op: BinaryOperator) -> &'static str {
    use BinaryOperator::*;
    match op {
        Add => "+",
        Subtract => "-",
        Multiply => "*",
        Divide => "/",
        Modulo => "%",
        Equal => "==",
        NotEqual => "!=",
        Less => "<",
        LessEqual => "<=",
        Greater => ">",
        GreaterEqual => ">=",
        And | LogicalAnd => "&",
        ExclusiveOr => "^",
        InclusiveOr | LogicalOr => "|",
        ShiftLeft => "<<",
        ShiftRight => ">>",
    }
}

fn math_function(function: MathFunction) -> &'static str {
    match function {
        MathFunction::Abs => "fabsf",
        MathFunction::Min => "least",
        MathFunction::Max => "most",
        MathFunction::Round => "rintf",
        MathFunction::Exp => "expf",
        MathFunction::Log => "logf",
        MathFunction::Sqrt => "sqrtf",
        MathFunction::Fma => "fmaf",
        other => unimplemented!("{other:?}"),
    }
}

struct Writer<'a> {
    module: &'a Module,
    function: &'a Function,
    info: &'a FunctionInfo,
    out: String,
}

impl Writer<'_> {
    fn function(&mut self) {
        let Self { module, function, .. } = *self;
        let arguments = function
            .arguments
            .iter()
            .enumerate()
            .map(|(index, argument)| format!("{} a{index}", type_name(module, argument.ty)));
        let result =
            function.result.as_ref().map_or("void".to_owned(), |result| type_name(module, result.ty));
        put!(self.out, "INLINE {result} {}({}) {{", identifier(&function.name), join(arguments, ", "));
        let intrinsic = INTRINSICS.iter().find(|(name, ..)| function.name.as_deref() == Some(name));
        if let Some((_, condition, body)) = intrinsic {
            put!(self.out, "#if {condition}\n{body}\n#else");
        }
        if intrinsic.is_none_or(|(_, condition, _)| *condition != "1") {
            for (handle, local) in function.local_variables.iter() {
                let value = local.init.map_or("{}".to_owned(), |init| self.constant(init));
                put!(self.out, "{} v{} = {value};", type_name(module, local.ty), handle.index());
            }
            self.block(&function.body);
        }
        put!(self.out, "{}}}", if intrinsic.is_some() { "#endif\n" } else { "" });
    }

    fn block(&mut self, block: &Block) {
        block.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Statement) {
        match *statement {
            Statement::Emit(ref range) => {
                for handle in range.clone() {
                    let is_place = self.type_of(handle).pointer_space().is_some();
                    put!(
                        self.out,
                        "{} e{} = {};",
                        if is_place { "auto&" } else { "const auto" },
                        handle.index(),
                        self.evaluate(handle, Self::name)
                    );
                }
            }
            Statement::Block(ref block) => self.braced("", &[block]),
            Statement::If { condition, ref accept, ref reject } => {
                self.braced(&format!("if ({})", self.name(condition)), &[accept]);
                self.braced("else", &[reject]);
            }
            // No kernel has a `continue`, so the two parts of a loop can be one.
            Statement::Loop { ref body, ref continuing, break_if: None } => {
                self.braced(
                    if self.has_constant_bound(body) { "#pragma unroll\nfor (;;)" } else { "for (;;)" },
                    &[body, continuing],
                );
            }
            Statement::Break => put!(self.out, "break;"),
            Statement::Return { value } => {
                put!(self.out, "return {};", value.map_or_else(String::new, |value| self.name(value)))
            }
            Statement::ControlBarrier(_) => put!(self.out, "__syncthreads();"),
            Statement::Store { pointer, value } => {
                put!(self.out, "{} = {};", self.name(pointer), self.name(value))
            }
            Statement::Atomic { pointer, fun: AtomicFunction::Add, value, result: Some(result) } => {
                put!(
                    self.out,
                    "const auto e{} = atomicAdd(&{}, {});",
                    result.index(),
                    self.name(pointer),
                    self.name(value)
                );
            }
            Statement::Call { function, ref arguments, result } => {
                let kept =
                    result.map_or_else(String::new, |result| format!("const auto e{} =", result.index()));
                let arguments = join(arguments.iter().map(|&argument| self.name(argument)), ", ");
                put!(self.out, "{kept} {}({arguments});", identifier(&self.module.functions[function].name));
            }
            ref other => unimplemented!("{other:?}"),
        }
    }

    fn braced(&mut self, head: &str, blocks: &[&Block]) {
        put!(self.out, "{head} {{");
        blocks.iter().for_each(|block| self.block(block));
        put!(self.out, "}}");
    }

    /// Whether a loop has a small constant bound. Such loops are unrolled, so that the arrays they index stay in
    /// registers.
    fn has_constant_bound(&self, body: &Block) -> bool {
        const LONGEST: u32 = 64;
        let condition = body.iter().find_map(|statement| {
            if let Statement::If { condition, .. } = statement { Some(*condition) } else { None }
        });
        let Some(Expression::Binary { op: BinaryOperator::Less, right, .. }) =
            condition.map(|condition| &self.function.expressions[condition])
        else {
            return false;
        };
        matches!(self.literal(*right), Some(Literal::U32(..=LONGEST)))
    }

    fn literal(&self, handle: Handle<Expression>) -> Option<Literal> {
        let expression = match self.function.expressions[handle] {
            Expression::Constant(constant) => {
                &self.module.global_expressions[self.module.constants[constant].init]
            }
            ref other => other,
        };
        if let Expression::Literal(literal) = *expression { Some(literal) } else { None }
    }

    fn type_of(&self, handle: Handle<Expression>) -> &TypeInner {
        self.info[handle].ty.inner_with(&self.module.types)
    }

    /// How to refer to an expression that has been evaluated, or need not be.
    fn name(&self, handle: Handle<Expression>) -> String {
        match self.function.expressions[handle] {
            Expression::Literal(_) | Expression::Constant(_) => {
                literal(self.literal(handle).expect("constants are scalars"))
            }
            Expression::ZeroValue(ty) => format!("{}{{}}", type_name(self.module, ty)),
            Expression::FunctionArgument(index) => format!("a{index}"),
            Expression::GlobalVariable(global) => identifier(&self.module.global_variables[global].name),
            Expression::LocalVariable(local) => format!("v{}", local.index()),
            _ => format!("e{}", handle.index()),
        }
    }

    /// A variable's initialiser, written inline because no expression has been evaluated yet.
    fn constant(&self, handle: Handle<Expression>) -> String {
        if self.function.expressions[handle].needs_pre_emit() {
            self.name(handle)
        } else {
            self.evaluate(handle, Self::constant)
        }
    }

    fn evaluate(&self, handle: Handle<Expression>, name: fn(&Self, Handle<Expression>) -> String) -> String {
        let len = |handle| {
            if let TypeInner::Vector { size, .. } = *self.type_of(handle) {
                Some(size as usize)
            } else {
                None
            }
        };
        let name = |handle| name(self, handle);
        let part = |handle, index: usize| {
            len(handle).map_or_else(|| name(handle), |_| format!("{}.v[{index}]", name(handle)))
        };
        let list = |parts: Vec<String>| {
            format!("{}{{{{{}}}}}", unnamed_type(self.module, self.type_of(handle)), parts.join(", "))
        };
        let each = |component: &dyn Fn(usize) -> String| {
            let scalar = scalar_name(self.type_of(handle).scalar().expect("it is a scalar or a vector"));
            let typed = |index| format!("({scalar})({})", component(index));
            len(handle).map_or_else(|| typed(0), |len| list((0..len).map(typed).collect()))
        };
        match self.function.expressions[handle] {
            Expression::Load { pointer } => name(pointer),
            Expression::Access { base, index } => format!("{}.v[(i32){}]", name(base), name(index)),
            Expression::AccessIndex { base, index } if self.is_struct(base) => {
                format!("{}.m{index}", name(base))
            }
            Expression::AccessIndex { base, index } => format!("{}.v[{index}]", name(base)),
            Expression::Compose { ty, ref components } => match self.module.types[ty].inner {
                TypeInner::Struct { .. } => format!(
                    "{}{{{}}}",
                    type_name(self.module, ty),
                    join(components.iter().copied().map(name), ", ")
                ),
                TypeInner::Array { .. } => list(components.iter().copied().map(name).collect()),
                _ => list(
                    components
                        .iter()
                        .flat_map(|&piece| (0..len(piece).unwrap_or(1)).map(move |index| part(piece, index)))
                        .collect(),
                ),
            },
            Expression::Splat { value, .. } => each(&|_| name(value)),
            Expression::Swizzle { vector, pattern, .. } => {
                each(&|index| part(vector, pattern[index] as usize))
            }
            Expression::Unary { op, expr } => {
                let sign = match op {
                    UnaryOperator::Negate => '-',
                    UnaryOperator::LogicalNot => '!',
                    UnaryOperator::BitwiseNot => '~',
                };
                each(&|index| format!("{sign}{}", part(expr, index)))
            }
            Expression::Binary { op: BinaryOperator::Add, left, right }
                if *self.type_of(handle) == TypeInner::Scalar(Scalar::U32) =>
            {
                format!("add_indices({}, {})", name(left), name(right))
            }
            Expression::Binary { op, left, right } => {
                each(&|index| format!("{} {} {}", part(left, index), operator(op), part(right, index)))
            }
            Expression::Select { condition, accept, reject } => each(&|index| {
                format!("{} ? {} : {}", part(condition, index), part(accept, index), part(reject, index))
            }),
            Expression::Math { fun: MathFunction::Unpack2x16float, arg, .. } => {
                format!("unpack_halves({})", name(arg))
            }
            Expression::Math { fun: MathFunction::Pack2x16float, arg, .. } => {
                format!("pack_halves({})", name(arg))
            }
            Expression::Math { fun, arg, arg1, arg2, .. } => each(&|index| {
                let arguments =
                    [Some(arg), arg1, arg2].into_iter().flatten().map(|argument| part(argument, index));
                format!("{}({})", math_function(fun), join(arguments, ", "))
            }),
            Expression::As { expr, .. } => each(&|index| part(expr, index)),
            Expression::Bitcast { expr, .. } => {
                let scalar = scalar_name(self.type_of(handle).scalar().expect("it is a scalar or a vector"));
                each(&|index| format!("bitcast<{scalar}>({})", part(expr, index)))
            }
            ref other => unimplemented!("{other:?}"),
        }
    }

    /// Whether the expression is a struct or a pointer to one.
    fn is_struct(&self, handle: Handle<Expression>) -> bool {
        let inner = match self.type_of(handle) {
            TypeInner::Pointer { base, .. } => &self.module.types[*base].inner,
            other => other,
        };
        matches!(inner, TypeInner::Struct { .. })
    }
}
