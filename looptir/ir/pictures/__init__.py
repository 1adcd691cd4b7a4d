"""Layouts as SVG: which thread holds each element, and which bank it lands in."""
