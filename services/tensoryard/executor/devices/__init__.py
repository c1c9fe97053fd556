"""The devices. All that reaches one goes through a `layout` of the `hardware`, which may span
several `hosts`. `arrays` converts between the wire's bytes and what a layout takes.
"""
