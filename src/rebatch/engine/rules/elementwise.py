"""Operators that work on each element alone."""

from __future__ import annotations

from rebatch.engine.call import Call
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, ML, rule
from rebatch.engine.rules.common import batch_first_input, batch_inputs, broadcast, reshape
from rebatch.engine.values import STACKED, Batched, Value


@rule("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Erf")
@rule("Exp", "Expm1", "Log", "Log1p", "Not", "BitwiseNot", "IsInf", "IsNaN", "Cast", "BitCast")
@rule("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
@rule("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")
@rule("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Selu", "Gelu", "Mish", "Swish")
@rule("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Softsign", "Shrink", "RegexFullMatch")
@rule("Gelu", "QuickGelu", "QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
@rule("Binarizer", "LabelEncoder", "CategoryMapper", domain=ML)
def unary(context: Context, call: Call) -> list[Batched]:
    return batch_first_input(context, call, call.batched().layout)


@rule("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Where", "StringConcat", "SwiGLU", "GeGLU")
@rule("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor")
@rule("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
@rule("Max", "Min", "Sum", "Mean", since=8)
def broadcasting(context: Context, call: Call) -> list[Batched]:
    inputs, layout = broadcast(context, call.operands)
    if call.op_type in ("SwiGLU", "GeGLU"):  # these need equal shapes
        inputs = [context.view(x, layout) for x in call.operands]
    return call.emit_batched(inputs, layout)


@rule("Max", "Min", "Sum", "Mean", until=8)
def equal_shapes(context: Context, call: Call) -> list[Batched]:
    return batch_inputs(context, call, range(len(call.inputs)), STACKED)


@rule("PRelu")
def prelu(context: Context, call: Call) -> list[Batched]:
    (x, slope), layout = broadcast(context, [call[0], call[1]])
    if not call.is_batched(0):  # only the slope may be broadcast
        x = context.view(call[0], layout)
    return call.emit_batched([x, slope], layout)


@rule("Identity")
def identity(context: Context, call: Call) -> Value:
    return call[0]


@rule("CastLike")
def cast_like(context: Context, call: Call) -> Value:
    return context.apply("Cast", call[0], to=int(call[1].type), **call.node.attributes)


@rule("Clip")
def clip(context: Context, call: Call) -> Results:
    if not call.is_batched(1, 2):
        return batch_first_input(context, call, call.batched().layout)
    x = call[0]
    for op_type, beyond, index in (("Max", "Less", 1), ("Min", "Greater", 2)):
        if call.optional(index) is None:
            continue
        bound = reshape(context, call[index], [])
        if x.type.is_floating_point():  # Clip ignores a bound that is NaN, and Max would return it
            x = context.apply("Where", context.apply(beyond, x, bound), bound, x)
        else:
            x = context.apply(op_type, x, bound)
    return x


@rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_binary(context: Context, call: Call) -> list[Batched]:
    inputs = call.shared_except(0, 3)
    (inputs[0], inputs[3]), layout = broadcast(context, [call[0], call[3]])
    return call.emit_batched(inputs, layout)
