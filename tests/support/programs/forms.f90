! Values, reductions, run-time values and cut-offs in Fortran, beside plain loops and intrinsics.
program forms
    use, intrinsic :: iso_fortran_env, only: int64
    use mpi_f08
    use hetrun
    implicit none
    integer, parameter :: n = 90, m = 11, kept = 4
    character(*), parameter :: square = 'real square(const real *a, const real *b) {' // &
        'return (a[0] - b[0]) * (a[0] - b[0]) + (a[1] - b[1]) * (a[1] - b[1]); }'
    character(*), parameter :: term = square // 'real term(const real *a, const real *b)'
    character(*), parameter :: out = square // 'void term(const real *a, const real *b, real *out)'
    ! An item is x, y and a weight, in multiples of 1/16: squares are exact, and some tie.
    double precision, target :: items(3, n), points(2, m), squares(n, m)
    type(hetrun_runtime) :: runtime
    type(hetrun_sum) :: job
    integer :: status, rank, ranks, i, t

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    call hetrun_open(runtime, status, ['devices=cpu'])
    items = reshape([(mod(i * 37, 80) / 16d0, mod(i * i, 64) / 16d0, mod(i, 5) + 1d0, i = 1, n)], shape(items))
    points = reshape([(t * 0.625d0, mod(t * 3, 4) * 1d0, t = 1, m)], shape(points))
    squares = reshape([((sum((items(:2, i) - points(:, t))**2), i = 1, n), t = 1, m)], shape(squares))
    call mistakes()
    call values_settings_and_arrays()
    call nearest(.false.)
    call nearest(.true.)
    call exponentials()
    call periods()
    call complex_result()
    call hetrun_close(runtime)
    call MPI_Finalize()
    print '(a)', 'ok'

contains

    subroutine begin(source)
        character(*), intent(in) :: source
        type(hetrun_sum) :: fresh
        job = fresh
        job%source = source
        job%place = HETRUN_SPREAD
        call job%set_input(items(:, n * rank / ranks + 1:n * (rank + 1) / ranks))
        call job%set_targets(points)
    end subroutine

    subroutine run()
        call hetrun_run(runtime, job, status)
        if (status /= HETRUN_OK) error stop hetrun_error_message()
    end subroutine

    subroutine require(holds, what)
        logical, intent(in) :: holds
        character(*), intent(in) :: what
        if (.not. holds) error stop 'wrong ' // what // '; the last error is ' // hetrun_error_message()
    end subroutine

    subroutine values_settings_and_arrays()
        double precision, target :: found(2, m), table(2, m), list(n)
        integer :: scale, c
        table = reshape([(t + 1d0, 0.5d0 - t, t = 1, m)], shape(table))
        list = [(mod(i, 7), i = 1, n)]
        call begin(out // '{ for (int c = 0; c < 2; c++)' // &
                   'out[c] = SCALE * W(TARGET_INDEX, c) * (a[c] - b[c]) + SHIFT * V(ITEM_INDEX) * a[2]; }')
        job%values = 2
        call job%set('SHIFT', 0.25)
        call job%set_array('W', table)
        call job%set_array('V', list)
        call job%set_result(found)
        do scale = 2, 3
            call job%set('SCALE', scale)
            call run()
            do t = 1, m
                do c = 1, 2
                    call require(found(c, t) == sum(scale * table(c, t) * (items(c, :) - points(c, t)) &
                                                    + list * items(3, :) / 4), 'values')
                end do
            end do
        end do
    end subroutine

    ! The row numbers are those of minloc, which gives 0 where the cut-off leaves no item.
    subroutine nearest(to_root)
        logical, intent(in) :: to_root
        double precision, target :: found(kept, m)
        integer(int64), target :: rows(kept, m)
        logical :: is_left(n)
        integer :: k
        call begin(term // '{ return square(a, b); }')
        job%reduction = HETRUN_SMALLEST
        job%kept = kept
        job%cutoff = 1
        job%dimensions = 2
        job%to_root = to_root
        rows = -77
        call job%set_result(found)
        call job%set_indices(rows)
        call run()
        if (to_root .and. rank > 0) then
            call require(all(rows == -77), 'indices off the root')
            return
        end if
        call require(any(rows == 0) .and. count(rows > 0) > size(rows) / 2, 'number of neighbours')
        do t = 1, m
            is_left = squares(:, t) < 1
            do k = 1, kept
                i = minloc(squares(:, t), 1, is_left)
                call require(rows(k, t) == i, 'index')
                if (i == 0) cycle
                call require(found(k, t) == squares(i, t), 'square')
                is_left(i) = .false.
            end do
        end do
    end subroutine

    subroutine exponentials()
        double precision, target :: logs(m), means(2, m)
        double precision :: weights(n, m)
        weights = exp(-squares)
        call begin(term // '{ return 1000 - square(a, b); }')
        job%reduction = HETRUN_LOGSUMEXP
        call job%set_result(logs)
        call run()
        call require(all(abs(logs - 1000 - log(sum(weights, 1))) < 1d-11), 'log-sum-exp')
        call begin(out // '{ out[0] = -square(a, b), out[1] = a[0], out[2] = a[2]; }')
        job%reduction = HETRUN_SOFTMAX
        job%values = 3
        call job%set_result(means)
        call run()
        call require(all(abs(means - matmul(items(1::2, :), weights) / spread(sum(weights, 1), 1, 2)) < 1d-11), 'softmax')
    end subroutine

    subroutine periods()
        double precision, target :: found(2, m)
        double precision :: offset(2), images(n)
        call begin(term // '{ return square(a, b); }')
        job%reduction = HETRUN_LARGEST
        job%kept = 2
        job%cutoff = 1.5
        job%periods = [5, 4]
        call job%set_result(found)
        call run()
        do t = 1, m
            do i = 1, n
                offset = items(:2, i) - points(:, t)
                images(i) = sum((offset - [5, 4] * anint(offset / [5, 4]))**2)
            end do
            images(maxloc(images, 1, images < 2.25)) = -maxval(images, images < 2.25)
            call require(all(found(:, t) == [-minval(images), maxval(images, images < 2.25)]), 'periodic squares')
        end do
    end subroutine

    subroutine complex_result()
        real, target :: times(n)
        complex, target :: spectrum(5, 2)
        type(hetrun_sum) :: fresh
        times = real(items(1, :))
        job = fresh
        job%source = 'void term(const real *a, long j, real *out) { out[0] = cos(j * a[0]), out[1] = -sin(j * a[0]); }'
        call job%set_input(times)
        call job%set_result(spectrum)
        call run()
        call require(all(abs([spectrum] - [(sum(exp((0, -1) * t * times)), t = 0, 9)]) < 1e-4), 'spectrum')
    end subroutine

    subroutine refused(cause)
        character(*), intent(in) :: cause
        call hetrun_run(runtime, job, status)
        call require(status == HETRUN_BAD_INPUT .and. index(hetrun_error_message(), cause) > 0, cause)
    end subroutine

    ! Only the last rank makes each of these.
    subroutine mistakes()
        double precision, target :: found(3, m), turned(m, 3), short(3 * m - 1)
        complex(kind(1d0)), target :: pairs(3 * m)
        integer(int64), target :: rows(3, m), few_rows(3, m - 1), more_rows(6, m)
        real, target :: narrow(2)
        character(40), parameter :: causes(*) = [character(40) :: 'has 3 reals, which the first dimension', &
            'first dimension', 'cannot be complex', 'shape of the result', 'contiguous', 'reals of one kind']
        do i = 1, size(causes)
            call begin(out // '{ out[0] = out[1] = out[2] = a[0]; }')
            job%reduction = HETRUN_MAX
            job%values = 3
            call job%set_result(found)
            call job%set_indices(rows)
            select case (merge(i, 0, rank == ranks - 1))
            case (1); call job%set_result(turned)
            case (2); call job%set_result(short)
            case (3); call job%set_result(pairs)
            case (4); call job%set_indices(few_rows)
            case (5); call job%set_indices(more_rows(::2, :))
            case (6); call job%set_array('W', narrow)
            end select
            call refused(trim(causes(i)))
        end do
    end subroutine
end program
