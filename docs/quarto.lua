-- A Pandoc filter for the labels, references and callouts that `-f quarto` writes.

local numbers, count = {}, 0

-- Number each display that `{#eq-...}` follows, and make it a link target.
local function number_equation(paragraph)
  local math, last = paragraph.content[1], paragraph.content[#paragraph.content]
  local label = math.t == "Math" and last.t == "Str" and last.text:match("^{#(eq%-.*)}$")
  if not label then return nil end
  count = count + 1
  numbers[label] = tostring(count)
  math.text = math.text .. "\\qquad \\text{(" .. count .. ")}"
  return pandoc.Para(pandoc.Span(math, { id = label }))
end

local function resolve_reference(cite)
  local label = cite.citations[1].id
  local text = numbers[label] or (label:match("^fig%-") and "The figure")
  return text and pandoc.Link(text, "#" .. label) or nil
end

-- Show a callout's title. In HTML, collapse an answer.
local function convert_callout(div)
  if not (div.classes[1] or ""):match("^callout%-") then return nil end
  local title = div.attributes.title or "Note"
  if div.attributes.collapse == "true" and FORMAT:match("html") then
    div.content:insert(1, pandoc.RawBlock("html", "<details><summary>" .. title .. "</summary>"))
    div.content:insert(pandoc.RawBlock("html", "</details>"))
  else
    div.content:insert(1, pandoc.Para(pandoc.Strong(title)))
  end
  return div
end

return { { Para = number_equation }, { Cite = resolve_reference, Div = convert_callout } }
