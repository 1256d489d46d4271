"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2130; --soft: #626b7d;
  --line: #e3e6ec; --good: #17794a; --warning: #9a6400; --error: #c22f3a; }
@media (prefers-color-scheme: dark) { :root { --page: #12151c; --card: #1b2029; --ink: #e7eaf0;
  --soft: #98a1b3; --line: #2d3442; --good: #55c790; --warning: #e8b44c; --error: #f5808a; } }
.c0 { --c: #3f72d8 } .c1 { --c: #f0a03c } .c2 { --c: #2fab8f } .c3 { --c: #e0627a }
.c4 { --c: #8d6bd6 } .c5 { --c: #62bde8 } .c6 { --c: #a8794f } .c7 { --c: #9cba3d }
.other { --c: #9aa3b2 } .good { --c: var(--good) } .warning { --c: var(--warning) }
.error { --c: var(--error) }
* { box-sizing: border-box; margin: 0; min-width: 0 }
body { background: var(--page); color: var(--ink); max-width: 1200px; margin: auto; padding: 24px;
  font: 14px/1.45 Inter, system-ui, sans-serif; font-variant-numeric: tabular-nums }
main { display: grid; grid-template-columns: 1fr 1fr; gap: 14px }
main + main { margin-top: 40px }
.wide, header { grid-column: 1 / -1 }
@media (max-width: 760px) { main { grid-template-columns: 1fr } }
h1 { font-size: 22px; display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: center }
h2 { font-size: 15px }
h1, p, dd, li, td, summary { overflow-wrap: anywhere }
.note, dt, th { color: var(--soft); font-size: 12.5px; font-weight: 400 }
.card, .tiles div { background: var(--card); border: 1px solid var(--line); border-radius: 10px;
  padding: 14px 18px }
.card > :is(div, ul, pre, details, svg) { margin-top: 10px }
.tiles { display: flex; flex-wrap: wrap; gap: 14px }
.tiles div { flex: 1 1 auto; padding: 10px 18px }
dd { font-size: 20px; font-weight: 600 }
.pill { color: var(--c); font-size: 12px; font-weight: 600; padding: 2px 10px; border-radius: 99px;
  background: color-mix(in srgb, var(--c) 14%, transparent); white-space: nowrap }
svg { display: block; width: 100%; overflow: visible }
rect, polygon { fill: var(--c) }
text { fill: var(--soft); font-size: 11.5px; text-anchor: middle }
text.end { text-anchor: end } text.small { font-size: 10.5px; fill: var(--ink) }
.grid { stroke: var(--line) } .break { stroke: var(--ink); stroke-dasharray: 4 3 }
.hover { fill: transparent } .hover:hover { fill: #8884 }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; justify-content: center; font-size: 12.5px;
  overflow-wrap: anywhere }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px;
  background: var(--c) }
.bars { display: grid; grid-template-columns: fit-content(40%) 1fr auto; column-gap: 12px;
  align-items: center; line-height: calc(var(--bar) + 2 * var(--gap)); --bar: 16px; --gap: 5px }
.few { --bar: 28px; --gap: 10px; padding-top: 14px }
.label { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.value { text-align: right }
.track { position: relative }
.track i { display: block; height: var(--bar); border-radius: 3px; background: var(--c) }
.track b { position: absolute; inset-block: calc(-1 * var(--gap));
  border-left: 1px dashed var(--ink) }
.scroll { overflow: auto; max-height: 480px }
table { width: 100%; border-collapse: collapse }
th, td { padding: 5px 0 5px 14px; text-align: right; border-bottom: 1px solid var(--line) }
td + td { white-space: nowrap } tr:last-child td { border: 0 }
:is(th, td):first-child { padding-left: 0; text-align: left }
ul { padding: 0 } li { display: flex; gap: 10px; align-items: baseline; padding: 4px 0 }
li .pill { flex: none }
details { border-top: 1px solid var(--line); padding-top: 8px } summary { cursor: pointer }
details .note { margin-top: 8px }
pre { white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: plaintext; max-height: 320px;
  overflow: auto; padding: 8px 12px; border-radius: 6px; background: var(--page);
  font: 12.5px/1.5 ui-monospace, monospace }
mark { color: inherit; background: color-mix(in srgb, var(--good) 24%, transparent) }
"""
