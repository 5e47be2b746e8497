//! Follows whole-number parameters through a kernel's expressions.
//!
//! A doubt arises at a division or a product, travels with the value through further integer
//! arithmetic, and counts if that value becomes a real. An index, an integer variable, a cast or a
//! `%` shows that an integer was meant, and ends it. So does a function that rounds, unless the
//! quotient has been multiplied first, as in `floor(r / RMAX * BINS)`.

use std::collections::BTreeSet;

use lang_c::ast::{
    self, BinaryOperator as Binary, Expression, Initializer, Statement, UnaryOperator as Unary,
};
use lang_c::span::{Node, Span};
use lang_c::visit::{self, Visit};

use super::types::{Declared, Number, Scope, Type};

/// A parameter stands in the source as this, its name, a plus and its value.
pub const MARK: &str = "hetrun_parameter_";

#[derive(Clone, Debug)]
pub enum Kind {
    Quotient {
        /// The variable that is divided, if it is just one.
        dividend: Option<String>,
        /// Whether the quotient has since been multiplied, and its lost remainder with it.
        is_scaled: bool,
    },
    Overflow,
    /// An `int` is shifted beyond its 31 bits.
    Shift,
}

/// An operation whose result depends on whether some parameters are integers.
#[derive(Clone, Debug)]
pub struct Doubt {
    pub kind: Kind,
    pub names: BTreeSet<String>,
    /// Where it is in the source.
    pub offset: usize,
}

#[derive(Default)]
pub struct Findings {
    pub doubts: Vec<Doubt>,
    /// The parameters in any quotient that drops a remainder, in doubt or not.
    pub divided: BTreeSet<String>,
    /// The parameters in arithmetic that may exceed an `int`.
    pub widened: BTreeSet<String>,
    /// Whether some of that arithmetic is known to.
    pub exceeds_int: bool,
}

/// What is known of an expression.
#[derive(Clone, Default)]
struct Value {
    kind: Type,
    constant: Option<i128>,
    /// The greatest magnitude that it takes.
    size: Option<f64>,
    /// Whether it is known not to be negative.
    is_natural: bool,
    /// The variable that it is, or is a quotient of.
    variable: Option<String>,
    /// The parameters that it is computed from.
    names: BTreeSet<String>,
    doubts: Vec<Doubt>,
}

impl Value {
    fn of(kind: Type) -> Self {
        Self { kind, ..Self::default() }
    }

    fn constant(number: Number, value: i128) -> Self {
        Self {
            constant: Some(value),
            size: Some(value.unsigned_abs() as f64),
            is_natural: value >= 0,
            ..Self::of(Type { depth: 0, number })
        }
    }

    /// The same where it is rounded down anyway, so that its quotients are in no doubt.
    fn rounded(mut self) -> Self {
        self.doubts.retain(|doubt| !matches!(doubt.kind, Kind::Quotient { is_scaled: false, .. }));
        self
    }
}

#[derive(Default)]
struct Walk<'a> {
    scope: Scope<'a>,
    /// The members of all structs.
    members: Scope<'a>,
    /// The type that the current function returns.
    result: Type,
    /// The name of `j` while the walk is in `term`, and its greatest value.
    output_index: (&'a str, f64),
    /// The variables and the parameters in remainders. Beside `j % N`, `j / N` is meant to be rounded.
    in_remainders: BTreeSet<String>,
    findings: Findings,
}

pub fn findings(unit: &ast::TranslationUnit, outputs: usize) -> Findings {
    let mut walk = Walk { output_index: ("", outputs as f64 - 1.0), ..Walk::default() };
    walk.visit_translation_unit(unit);
    walk.findings.doubts.retain(|doubt| match &doubt.kind {
        Kind::Quotient { dividend: Some(dividend), .. } => {
            !(walk.in_remainders.contains(dividend) && doubt.names.is_subset(&walk.in_remainders))
        }
        _ => true,
    });
    walk.findings
}

fn literal(integer: &ast::Integer) -> Value {
    let radix = match integer.base {
        ast::IntegerBase::Decimal => 10,
        ast::IntegerBase::Octal => 8,
        ast::IntegerBase::Hexadecimal => 16,
        ast::IntegerBase::Binary => 2,
    };
    let value = i128::from_str_radix(&integer.number, radix).unwrap_or(0);
    let is_unsigned = integer.suffix.unsigned || (radix != 10 && value > i32::MAX.into());
    let number = match (integer.suffix.size, is_unsigned) {
        (ast::IntegerSize::Int, true) if value <= u32::MAX.into() => Number::Unsigned,
        (ast::IntegerSize::Int, false) if value <= i32::MAX.into() => Number::Int,
        _ => Number::Long,
    };
    Value::constant(number, value)
}

impl<'a> Walk<'a> {
    fn convert(&mut self, value: Value, to: Type) -> Value {
        if to == Type::REAL {
            self.findings.doubts.extend(value.doubts);
        }
        Value::of(to)
    }

    /// Two values brought to their common type, as for an operator.
    fn join(&mut self, a: Value, b: Value) -> Value {
        let (kind, doubts) = (a.kind.max(b.kind), [a.doubts, b.doubts].concat());
        let joined = Value { names: &a.names | &b.names, doubts, ..Value::of(kind) };
        if kind.is_integer() { joined } else { self.convert(joined, kind) }
    }

    fn arithmetic(&mut self, operator: &Binary, a: Value, b: Value, offset: usize) -> Value {
        let (constants, sizes) = (a.constant.zip(b.constant), a.size.zip(b.size));
        let is_exact = matches!(b.constant, Some(1 | -1))
            || constants.is_some_and(|(a, b)| a.checked_rem(b) == Some(0));
        let is_natural = a.is_natural && b.is_natural && *operator != Binary::Minus;
        let dividend = a.variable.clone().filter(|_| *operator == Binary::Divide);
        let mut value = self.join(a, b);
        if !value.kind.is_integer() {
            return value;
        }
        (value.is_natural, value.variable) = (is_natural, dividend.clone());
        for doubt in &mut value.doubts {
            if let Kind::Quotient { is_scaled, .. } = &mut doubt.kind {
                *is_scaled |= *operator == Binary::Multiply;
            }
        }
        (value.constant, value.size) = match operator {
            Binary::Plus => {
                (constants.and_then(|(a, b)| a.checked_add(b)), sizes.map(|(a, b)| a + b))
            }
            Binary::Minus => {
                (constants.and_then(|(a, b)| a.checked_sub(b)), sizes.map(|(a, b)| a + b))
            }
            Binary::Multiply => {
                (constants.and_then(|(a, b)| a.checked_mul(b)), sizes.map(|(a, b)| a * b))
            }
            _ => (constants.and_then(|(a, b)| a.checked_div(b)), None),
        };
        value.size = value.constant.map(|constant| constant.unsigned_abs() as f64).or(value.size);
        let exceeds =
            |most: f64| !value.names.is_empty() && value.size.is_some_and(|size| size > most);
        let is_unbounded = *operator == Binary::Multiply && value.size.is_none();
        if value.kind == Type::INT && (is_unbounded || exceeds(i32::MAX.into())) {
            self.findings.widened.extend(value.names.clone());
            self.findings.exceeds_int |= exceeds(i32::MAX.into());
        }
        // OUTPUTS is a count, so a division with it is meant as C's integer division.
        let has_parameter = value.names.iter().any(|name| name != "OUTPUTS");
        let doubt = match operator {
            Binary::Divide if has_parameter && !is_exact => {
                self.findings.divided.extend(value.names.clone());
                Some(Kind::Quotient { dividend, is_scaled: false })
            }
            Binary::Divide => None,
            _ => exceeds(i64::MAX as f64).then_some(Kind::Overflow),
        };
        value.doubts.extend(doubt.map(|kind| Doubt { kind, names: value.names.clone(), offset }));
        value
    }

    fn binary(&mut self, expression: &'a ast::BinaryOperatorExpression) -> Value {
        let (a, b) = (self.value(&expression.lhs.node), self.value(&expression.rhs.node));
        match &expression.operator.node {
            operator @ (Binary::Plus | Binary::Minus | Binary::Multiply | Binary::Divide) => {
                self.arithmetic(operator, a, b, expression.operator.span.start)
            }
            Binary::Index => Value::of(a.kind.max(b.kind).pointee()),
            Binary::Modulo | Binary::AssignModulo => {
                self.in_remainders.extend(b.names.into_iter().chain(a.variable));
                Value::of(a.kind.max(b.kind))
            }
            Binary::BitwiseAnd | Binary::BitwiseOr | Binary::BitwiseXor => {
                Value::of(a.kind.max(b.kind))
            }
            Binary::ShiftLeft if a.kind == Type::INT && !b.names.is_empty() => {
                let size = a.size.zip(b.size).map_or(0.0, |(size, bits)| size * bits.exp2());
                let doubt = Doubt {
                    kind: Kind::Shift,
                    names: BTreeSet::new(),
                    offset: expression.operator.span.start,
                };
                let wraps = b.constant.is_some() && size > i32::MAX.into();
                Value { doubts: wraps.then_some(doubt).into_iter().collect(), ..Value::of(a.kind) }
            }
            Binary::ShiftLeft | Binary::ShiftRight => Value::of(a.kind),
            Binary::Less
            | Binary::Greater
            | Binary::LessOrEqual
            | Binary::GreaterOrEqual
            | Binary::Equals
            | Binary::NotEquals => {
                self.join(a, b);
                Value::of(Type::INT)
            }
            Binary::LogicalAnd | Binary::LogicalOr => Value::of(Type::INT),
            _assignment => self.convert(b, a.kind),
        }
    }

    fn call(&mut self, call: &'a ast::CallExpression) -> Value {
        let name = if let Expression::Identifier(name) = &call.callee.node {
            &*name.node.name
        } else {
            ""
        };
        let mut arguments: Vec<_> =
            call.arguments.iter().map(|argument| self.value(&argument.node)).collect();
        let own = self.scope.find(name).cloned();
        match (&own, name, &mut arguments[..]) {
            (None, "abs", [a]) => {
                return Value { constant: a.constant.map(i128::saturating_abs), ..a.clone() };
            }
            (None, "min" | "max", [a, b]) => return self.join(a.clone(), b.clone()),
            (None, "isnan" | "isinf" | "isfinite", _) => return Value::of(Type::INT),
            // C rounds a negative quotient up.
            (None, "floor" | "floorf", [Value { is_natural: false, .. }]) => {}
            (None, "floor" | "floorf" | "trunc" | "truncf", [rounded])
            | (None, "add", [_, rounded, _]) => {
                *rounded = rounded.clone().rounded();
            }
            _ => {}
        }
        // Any other function that the file does not declare is a math function.
        let function = own.unwrap_or_default();
        for (place, argument) in arguments.into_iter().enumerate() {
            self.convert(argument, function.parameters.get(place).map_or(Type::REAL, |p| p.kind));
        }
        Value::of(function.kind)
    }

    fn value(&mut self, expression: &'a Expression) -> Value {
        match expression {
            Expression::Identifier(name) => {
                match (&*name.node.name, name.node.name.strip_prefix(MARK)) {
                    (_, Some(parameter)) => Value {
                        names: [parameter.into()].into(),
                        ..Value::constant(Number::Int, 0)
                    },
                    (name, None) => Value {
                        size: (name == self.output_index.0).then_some(self.output_index.1),
                        is_natural: name == self.output_index.0,
                        variable: Some(name.into()),
                        ..Value::of(
                            self.scope.find(name).map_or(Type::REAL, |declared| declared.kind),
                        )
                    },
                }
            }
            Expression::Constant(constant) => match &constant.node {
                ast::Constant::Integer(integer) => literal(integer),
                ast::Constant::Float(_) => Value::of(Type::REAL),
                ast::Constant::Character(_) => Value::of(Type::INT),
            },
            Expression::Member(member) => {
                self.value(&member.node.expression.node);
                Value::of(
                    self.members
                        .find(&member.node.identifier.node.name)
                        .map_or(Type::REAL, |m| m.kind),
                )
            }
            Expression::UnaryOperator(unary) => {
                let value = self.value(&unary.node.operand.node);
                match unary.node.operator.node {
                    Unary::Plus => value,
                    Unary::Minus => {
                        let constant = value.constant.map(i128::saturating_neg);
                        Value { constant, is_natural: false, variable: None, ..value }
                    }
                    Unary::Address => Value::of(Type { depth: value.kind.depth + 1, ..value.kind }),
                    Unary::Indirection => Value::of(value.kind.pointee()),
                    Unary::Negate => Value::of(Type::INT),
                    _ => Value::of(value.kind),
                }
            }
            Expression::Cast(cast) => {
                let (value, to) =
                    (self.value(&cast.node.expression.node), &cast.node.type_name.node);
                self.convert(value, self.scope.read(&to.specifiers, to.declarator.as_ref()).kind)
            }
            Expression::Conditional(choice) => {
                let ast::ConditionalExpression { condition, then_expression, else_expression } =
                    &choice.node;
                let [_, a, b] = [condition, then_expression, else_expression]
                    .map(|part| self.value(&part.node));
                self.join(a, b)
            }
            Expression::CompoundLiteral(literal) => {
                let to = &literal.node.type_name.node;
                let kind = self.scope.read(&to.specifiers, to.declarator.as_ref()).kind;
                literal
                    .node
                    .initializer_list
                    .iter()
                    .for_each(|item| self.initialise(&item.node.initializer, kind.pointee()));
                Value::of(kind)
            }
            Expression::BinaryOperator(binary) => self.binary(&binary.node),
            Expression::Call(call) => self.call(&call.node),
            Expression::Comma(parts) => {
                parts.iter().fold(Value::default(), |_, part| self.value(&part.node))
            }
            Expression::SizeOfTy(_) | Expression::SizeOfVal(_) => {
                Value::of(Type { depth: 0, number: Number::Long })
            }
            _ => {
                visit::visit_expression(self, expression, &Span { start: 0, end: 0 });
                Value::of(Type::REAL)
            }
        }
    }

    fn initialise(&mut self, initialiser: &'a Node<Initializer>, kind: Type) {
        match &initialiser.node {
            Initializer::Expression(expression) => {
                let value = self.value(&expression.node);
                self.convert(value, kind);
            }
            Initializer::List(items) => items
                .iter()
                .for_each(|item| self.initialise(&item.node.initializer, kind.pointee())),
        }
    }
}

impl<'a> Visit<'a> for Walk<'a> {
    fn visit_expression(&mut self, expression: &'a Expression, _: &'a Span) {
        self.value(expression);
    }

    fn visit_declaration(&mut self, declaration: &'a ast::Declaration, _: &'a Span) {
        declaration
            .specifiers
            .iter()
            .for_each(|it| self.visit_declaration_specifier(&it.node, &it.span));
        for ast::InitDeclarator { declarator, initializer } in
            declaration.declarators.iter().map(|it| &it.node)
        {
            let declared = self.scope.read(&declaration.specifiers, Some(declarator));
            initializer.iter().for_each(|initialiser| self.initialise(initialiser, declared.kind));
            self.scope.0.push(declared);
        }
    }

    fn visit_struct_field(&mut self, field: &'a ast::StructField, span: &'a Span) {
        visit::visit_struct_field(self, field, span);
        let members = field
            .declarators
            .iter()
            .map(|it| self.scope.read(&field.specifiers, it.node.declarator.as_ref()));
        self.members.0.extend(members);
    }

    fn visit_enumerator(&mut self, enumerator: &'a ast::Enumerator, _: &'a Span) {
        self.scope.0.push(Declared {
            name: &enumerator.identifier.node.name,
            kind: Type::INT,
            parameters: Vec::new(),
        });
    }

    fn visit_function_definition(&mut self, definition: &'a ast::FunctionDefinition, _: &'a Span) {
        let function = self.scope.read(&definition.specifiers, Some(&definition.declarator));
        let index = function
            .parameters
            .last()
            .filter(|last| function.name == "term" && last.kind.is_integer());
        (self.result, self.output_index.0) = (function.kind, index.map_or("", |index| index.name));
        self.scope.0.push(function.clone());
        let outer = self.scope.0.len();
        self.scope.0.extend(function.parameters);
        self.visit_statement(&definition.statement.node, &definition.statement.span);
        self.scope.0.truncate(outer);
    }

    fn visit_statement(&mut self, statement: &'a Statement, span: &'a Span) {
        let outer = self.scope.0.len();
        match statement {
            Statement::Return(Some(result)) => {
                let value = self.value(&result.node);
                self.convert(value, self.result);
            }
            _ => visit::visit_statement(self, statement, span),
        }
        self.scope.0.truncate(outer);
    }
}
