"""Models that use subscripts, sums and loops in ways that the examples do not. `;` ends a line."""

UNUSUAL_MODELS = {
    "strided, padded convolution": "input x[2, 7, 6];"
    "param K[3, 2, 3, 2], b[3], L[2, 3, 2, 2], c[2];"
    "a = tanh(conv2d(x, K, b, 2, 1)); z = conv2d(a, L, c, 2, 1); output z; J = sum(z^2)",
    "symbolic convolution, pool and flatten": "input x[C, H, W]; param K[F, C, 2, 2], b[F];"
    "v = flatten(avg_pool2d(tanh(conv2d(x, K, b)), 2)); J = sum(sin(v[i])*i for i)",
    "overlapping pool": "input x[7, 7]; param w[7, 7]; h = max_pool2d(w*x, 3, 2, 1); output h;"
    "J = sum(h^2)",
    "depthwise, dilated": "input x[C, N]; param k[C, 3], g[C, N]; u = g*x;"
    "y[c, i in N] = sum(k[c, a]*u[c, i + 2*a - 2] for a); output y; J = sum(y^3)",
    "channels last": "input x[T, D]; param K[3, D, E], g[D]; u = g*x;"
    "y[t in T, e] = sum(K[a, d, e]*u[t - a, d] for a, d); output y; J = sum(tanh(y))",
    "locally connected": "input x[6]; param W[4, 3], g[6]; u = g*x;"
    "y[i] = sum(W[i, a]*u[i + a] for a); output y; J = sum(y^2)",
    "transposed convolution": "input x[4]; param k[3], g[4]; u = g*x;"
    "y[n in 9] = sum(u[i]*k[n - 2*i] for i); output y; J = sum(sin(y))",
    "true convolution": "input x[H, W]; param k[K, 2], g[H, W]; u = g*x;"
    "y[m in H + K - 1, n in W] = sum(u[i, j]*k[m - i, n - j] for i, j); output y; J = sum(y^2)",
    "autocorrelation": "input x[N]; param g[N]; u = g*x;"
    "r[a in 3] = sum(u[i]*u[i + a] for i); output r; J = sum(r^2)",
    "relative positions": "input x[T]; param r[2*T - 1];"
    "y[t in T] = sum(r[t - u + T - 1]*x[u] for u); output y; J = sum(y^2)",
    "reversal and differences": "input x[N]; param w[N]; u = w*x; v[i in N] = u[N - 1 - i]*u[i];"
    "output v; J = sum((v[i + 1] - v[i])^2 for i in N - 1)",
    "diagonals": "input x[D]; param A[D, D], B[D, D]; M = A @ B;"
    "J = sum(M[i, i]*x[i] for i)^2 + sum(M[i, i + 1] for i)",
    "tied embedding": "input token[T] in V, next[T] in V; param E[V, D], P[T, D];"
    "h[t] = tanh(E[token[t]] + P[t]); p = softmax(h @ E.T);"
    "J = -mean(log(p[t, next[t]]) for t)",
    "two look-ups": "input u in U, v in V, r; param P[U, D], Q[V, D], B[U, V];"
    "J = (sum(P[u, k]*Q[v, k] for k) + B[u, v] - r)^2 + sum(P^2)/10",
    "bigrams": "input s[T] in V; param A[V, V]; J = sum(A[s[t], s[t + 1]]^2 for t in T - 1)",
    "look-up of a look-up": "input i in A; shared m[A] in B; param w[B, D]; J = sum(w[m[i]]^3)",
    "experts": "input x[D], e in E; param W[E, H, D]; h = W[e] @ x; output h; J = sum(h^2)",
    "hinge": "input x[D], y in C; param W[C, D]; s = W @ x;"
    "J = sum(where(j == y, 0, max(0, s[j] - s[y] + 1)) for j)",
    "heads by subscripts": "const H = 2; const K = 3; input x[T, 6]; param W[6, 6]; q = x @ W;"
    "S[h in H, t, u] = sum(q[t, K*h + j]*x[u, K*h + j] for j in K); output S; J = sum(tanh(S))",
    "bilinear": "input x[A], y[B]; param W[C, A, B];"
    "z[c] = sum(x[a]*W[c, a, b]*y[b] for a, b); output z; J = sum(z^2)",
    "low rank": "input x[D]; param U[H, R], s[R], V[D, R];"
    "z[i] = sum(U[i, r]*s[r]*V[k, r]*x[k] for r, k); output z; J = sum(z^2)",
    "weight norm": "input x[D]; param V[H, D], g[H];"
    "W[i, k] = g[i]*V[i, k]/sqrt(sum(V[i, m]^2 for m)); z = W @ x; output z; J = sum(tanh(z))",
    "guarded weights": "input x[D]; param V[H, D]; W = where(V > 0, sqrt(V), V);"
    "z = W @ x; output z; J = sum(tanh(z))",
    "radial basis": "input x[D], y; param c[H, D], w[H];"
    "a[j] = exp(-sum((x[k] - c[j, k])^2 for k)); J = (w @ a - y)^2",
    "loss times a penalty": "input x[D]; param w[D]; r = sum(w^2); J = r*(w @ x)^2 + log(r)",
    "loss as output": "input x[D]; param w[D]; output J; J = sqrt(1 + (w @ x)^2)",
    "constant gradient": "input x[D]; param w[D], unused[D]; z = x + w; output z; J = 3*sum(z)",
    "output without the input": "input x[D]; param w[D]; a = w^2; output a; J = a @ x",
    "shared first": "shared m[D]; input x[D]; param w[D]; a = m*w*x; output a; J = sum(a^2)",
    "no input": "param A[M, N], X[N, P], B[P, M]; J = sum((A @ X @ B)^2)",
    "causal mask": "input x[T]; param w[T];"
    "c[t in T] = sum(where(u <= t, w[u]*x[u], 0) for u); output c; J = sum(c^2)",
    "concatenation": "input x[T, D]; param W[H, H + D], h_0[H]; h[-1] = h_0; for t in T:;"
    "    h[t] = tanh(W @ concat(h[t-1], x[t])); output h; J = sum(h[T-1]^2)",
    "two steps back": "input x[T]; param a, b, s; h[-1] = s; h[-2] = s*x[0]; for t in T:;"
    "    h[t] = tanh(a*h[t-1] + b*h[t-2] + x[t] - x[t-1]); output h; J = sum(h^2)",
    "encoder and decoder": "input s[T] in V, y[U, H]; param E[V, H], A[H, H], B[H, H]; for t in T:;"
    "    h[t] = tanh(A @ h[t-1] + E[s[t]]); g[-1] = h[T-1]; for u in U:;"
    "    p[u] = softmax(h @ g[u-1]);     g[u] = tanh(B @ g[u-1] + p[u] @ h); J = sum((g - y)^2)",
    "convolution in a loop": "input x[T, N]; param k[3]; for t in T:;"
    "    h[t, i] = tanh(sum(k[a]*h[t-1, i + a - 1] for a) + x[t, i]); output h; J = sum(h^2)",
    "loop without inputs": "input y[T, H]; param A[H, H], s[H]; h[-1] = s; for t in T:;"
    "    h[t] = tanh(A @ h[t-1]); J = sum((h - y)^2)",
    "loop without a cycle": "input x[T, D]; param W[D, D]; for t in T:;"
    "    a[t] = tanh(W @ x[t]);     b[t] = a[t]*a[t-1]; output b; J = sum(b^2)",
    "laplacian": "input x[D]; param W[H, D], v[H]; u = v @ tanh(W @ x); g = diff(u, x); output u;"
    "J = sum(diff(g[i], x[i]) for i)^2 + sum(g^2)",
}


def expand_model_text(model):
    """Return the one-line `model` with a line for each `;`, and its loop bodies indented."""
    lines = [line.removeprefix(" ") for line in model.replace(";    ", ";     ").split(";")]
    return "\n".join("    " + line.strip() if line.startswith(" ") else line for line in lines)
