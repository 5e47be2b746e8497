//! As much of C's types as tells integers from reals.

use lang_c::ast::{
    DeclarationSpecifier, Declarator, DeclaratorKind, DerivedDeclarator, SpecifierQualifier,
    TypeSpecifier,
};
use lang_c::span::Node;

/// In the order in which C converts them: of two operands, the result has the later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Number {
    Int,
    Unsigned,
    Long,
    /// Also a struct, and whatever else is no integer.
    #[default]
    Real,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Type {
    /// The levels of pointer or array around the number. A pointer plus an integer is a pointer.
    pub depth: usize,
    pub number: Number,
}

impl Type {
    pub const INT: Self = Self { depth: 0, number: Number::Int };
    pub const REAL: Self = Self { depth: 0, number: Number::Real };

    pub fn is_integer(self) -> bool {
        self.depth == 0 && self != Self::REAL
    }

    pub fn pointee(self) -> Self {
        Self { depth: self.depth.saturating_sub(1), ..self }
    }
}

/// A declared variable, type or function.
#[derive(Clone, Debug, Default)]
pub struct Declared<'a> {
    pub name: &'a str,
    /// For a function, that of its result.
    pub kind: Type,
    pub parameters: Vec<Declared<'a>>,
}

/// A word before a declarator, which may be part of a type.
pub trait Specifier {
    fn of_type(&self) -> Option<&TypeSpecifier>;
}

impl Specifier for DeclarationSpecifier {
    fn of_type(&self) -> Option<&TypeSpecifier> {
        if let Self::TypeSpecifier(specifier) = self { Some(&specifier.node) } else { None }
    }
}

impl Specifier for SpecifierQualifier {
    fn of_type(&self) -> Option<&TypeSpecifier> {
        if let Self::TypeSpecifier(specifier) = self { Some(&specifier.node) } else { None }
    }
}

/// The names that are in scope, the innermost last.
#[derive(Default)]
pub struct Scope<'a>(pub Vec<Declared<'a>>);

impl<'a> Scope<'a> {
    pub fn find(&self, name: &str) -> Option<&Declared<'a>> {
        self.0.iter().rev().find(|declared| declared.name == name)
    }

    /// What a declaration with these parts declares.
    pub fn read(
        &self,
        specifiers: &[Node<impl Specifier>],
        mut declarator: Option<&'a Node<Declarator>>,
    ) -> Declared<'a> {
        let kinds =
            specifiers.iter().filter_map(|specifier| specifier.node.of_type()).map(|specifier| {
                let number = match specifier {
                    TypeSpecifier::TypedefName(name) => {
                        return self
                            .find(&name.node.name)
                            .map_or(Type::REAL, |declared| declared.kind);
                    }
                    TypeSpecifier::Char
                    | TypeSpecifier::Short
                    | TypeSpecifier::Int
                    | TypeSpecifier::Signed
                    | TypeSpecifier::Bool
                    | TypeSpecifier::Enum(_) => Number::Int,
                    TypeSpecifier::Unsigned => Number::Unsigned,
                    TypeSpecifier::Long => Number::Long,
                    _ => Number::Real,
                };
                Type { depth: 0, number }
            });
        let mut declared =
            Declared { kind: kinds.max().unwrap_or(Type::INT), ..Declared::default() };
        while let Some(Node { node: Declarator { kind, derived, .. }, .. }) = declarator.take() {
            for part in derived {
                match &part.node {
                    DerivedDeclarator::Function(function) => {
                        let parameters =
                            function.node.parameters.iter().map(|parameter| &parameter.node);
                        declared.parameters = parameters
                            .map(|p| self.read(&p.specifiers, p.declarator.as_ref()))
                            .collect();
                    }
                    DerivedDeclarator::KRFunction(_) => {}
                    _ => declared.kind.depth += 1,
                }
            }
            match &kind.node {
                DeclaratorKind::Identifier(name) => declared.name = &name.node.name,
                DeclaratorKind::Declarator(inner) => declarator = Some(inner),
                DeclaratorKind::Abstract => {}
            }
        }
        declared
    }
}
