! hetrun for Fortran, over the C interface. See c-and-fortran.md in the manual.
!
! Items and outputs are numbered from 1. Arrays that a sum is given must be contiguous, must have the
! `target` attribute, and must stay where they are until it has run.
module hetrun
    use, intrinsic :: iso_c_binding
    use mpi_f08, only: MPI_Comm
    implicit none
    private
    public :: hetrun_open, hetrun_run, hetrun_close, hetrun_error_message, hetrun_abort, hetrun_warning
    public :: hetrun_register, hetrun_mark_changed, hetrun_unregister

    integer, parameter, public :: HETRUN_OK = 0, HETRUN_FAILED = 1, HETRUN_BAD_INPUT = 2, HETRUN_STOPPED = 75
    integer, parameter, public :: HETRUN_ADD = 0, HETRUN_MIN = 1, HETRUN_MAX = 2, HETRUN_SMALLEST = 3, HETRUN_LARGEST = 4
    integer, parameter, public :: HETRUN_LOGSUMEXP = 5, HETRUN_SOFTMAX = 6
    integer, parameter, public :: HETRUN_EVERYWHERE = 0, HETRUN_ON_ROOT = 1, HETRUN_SPREAD = 2
    integer, parameter :: HETRUN_F64 = 0, HETRUN_F32 = 1, HETRUN_I64 = 2, HETRUN_TO_ROOT = 1, HETRUN_TILED = 2
    integer, parameter :: HETRUN_STRICT_MATH = 4, HETRUN_FAST_MATH = 8, HETRUN_INDICES_FROM_1 = 16, INPUT_I32 = 9

    ! These four are hetrun_chunk, hetrun_sum, hetrun_setting and hetrun_lookup of hetrun.h.
    type, bind(c) :: c_chunk
        type(c_ptr) :: input
        integer(c_int64_t) :: first_item, items
        type(c_ptr) :: sums
        integer(c_int64_t) :: first_output, outputs
        type(c_ptr) :: item_outputs, state
    end type

    type, bind(c) :: c_sum
        integer(c_size_t) :: size = 0
        type(c_funptr) :: add = c_null_funptr
        type(c_ptr) :: context = c_null_ptr, input = c_null_ptr
        integer(c_int64_t) :: items = 0, item_bytes = 0
        type(c_ptr) :: result = c_null_ptr
        integer(c_int64_t) :: outputs = 0
        type(c_ptr) :: item_results = c_null_ptr
        integer(c_int64_t) :: item_outputs = 0
        type(c_ptr) :: state = c_null_ptr
        integer(c_int64_t) :: state_bytes = 0
        type(c_ptr) :: gpu_term = c_null_ptr, gpu_scatter = c_null_ptr, name = c_null_ptr
        integer(c_int64_t) :: step = 0
        real(c_double) :: bound = 0
        integer(c_int32_t) :: type = HETRUN_F64, reduction = 0, place = 0, flags = 0
        type(c_ptr) :: source = c_null_ptr, parameters = c_null_ptr, input_array = c_null_ptr, targets = c_null_ptr
        integer(c_int64_t) :: target_count = 0, target_bytes = 0
        type(c_ptr) :: target_array = c_null_ptr, outside = c_null_ptr
        integer(c_int64_t) :: target_place = 0, values = 0, kept = 0
        type(c_ptr) :: indices = c_null_ptr, settings = c_null_ptr, arrays = c_null_ptr
        real(c_double) :: cutoff = 0
        type(c_ptr) :: periods = c_null_ptr
        integer(c_int64_t) :: period_count = 0, dimensions = 0
    end type

    type, bind(c) :: c_setting
        type(c_ptr) :: name = c_null_ptr
        real(c_double) :: value = 0
    end type

    type, bind(c) :: c_lookup
        type(c_ptr) :: name = c_null_ptr, values = c_null_ptr
        integer(c_int64_t) :: rows = 0, columns = 0
    end type

    ! The devices of a communicator's ranks.
    type, public :: hetrun_runtime
        type(c_ptr), private :: handle = c_null_ptr
    end type

    ! What the module knows of one registered array. Entries are used again and never freed, so a sum
    ! that still names an unregistered array finds another generation here, and no freed memory.
    type :: array_entry
        type(c_ptr) :: handle = c_null_ptr
        integer(c_int64_t) :: generation = 0, rows = 0, row_bytes = 0
        integer :: type = -1
        type(array_entry), pointer :: next_free => null()
    end type

    type(array_entry), pointer :: free_entries => null()

    ! A registered array: the ranks keep their copies of it until some rank marks it as changed.
    type, public :: hetrun_array
        type(array_entry), pointer, private :: entry => null()
        integer(c_int64_t), private :: generation = 0
    end type

    ! What the source knows by a name: a parameter's text, a setting's value, or an array of this type.
    type :: named
        character(:), allocatable :: name, text
        real(c_double) :: value = 0
        type(c_lookup) :: array
        integer :: type = -1
    end type

    ! One reduction. The last dimension of the input, the targets, the item results and the source's
    ! arrays counts the rows. The first of the result and the indices counts the numbers of one output.
    type, public :: hetrun_sum
        integer :: reduction = HETRUN_ADD, place = HETRUN_EVERYWHERE, target_place = HETRUN_EVERYWHERE
        logical :: to_root = .false., tiled = .false., strict_math = .false., fast_math = .false.
        ! The number of items, for a sum without an input.
        integer(c_int64_t) :: items = 0
        integer(c_int64_t) :: step = 0
        real(c_double) :: bound = 0
        character(:), allocatable :: gpu_term, gpu_scatter, name
        ! In place of a subroutine: the term as C source, in the language of `hetrun kernel`.
        character(:), allocatable :: source
        ! The values that the term puts into `out`, and the terms that HETRUN_SMALLEST or HETRUN_LARGEST keeps.
        integer :: values = 0, kept = 0
        ! A position is the first `dimensions` values of a row. There is one period, or one for each axis.
        real(c_double) :: cutoff = 0
        real(c_double), allocatable :: periods(:)
        integer :: dimensions = 0
        type(named), allocatable, private :: parameters(:), settings(:), arrays(:)
        integer(c_int64_t), allocatable, private :: result_extents(:), index_extents(:)
        logical, private :: is_complex = .false.
        type(hetrun_array), allocatable, private :: input_array, target_array
        type(c_sum), private :: raw
        integer(c_int64_t), private :: items_with_input = 0, items_with_results = 0
        integer, private :: input_type = -1, item_type = -1, target_type = -1
    contains
        procedure, private :: set_input_f64, set_input_f32, set_input_i64, set_input_i32, set_input_array
        generic :: set_input => set_input_f64, set_input_f32, set_input_i64, set_input_i32, set_input_array
        procedure, private :: set_targets_f64, set_targets_f32, set_targets_array
        generic :: set_targets => set_targets_f64, set_targets_f32, set_targets_array
        procedure, private :: set_parameter_f64, set_parameter_f32, set_parameter_integer, set_parameter_text
        generic :: set_parameter => set_parameter_f64, set_parameter_f32, set_parameter_integer, set_parameter_text
        procedure, private :: set_f64, set_f32, set_integer
        generic :: set => set_f64, set_f32, set_integer
        procedure, private :: set_array_f64, set_array_f32
        generic :: set_array => set_array_f64, set_array_f32
        procedure :: set_indices
        procedure, private :: set_state_f64, set_state_f32, set_state_i64, set_state_i32
        generic :: set_state => set_state_f64, set_state_f32, set_state_i64, set_state_i32
        procedure, private :: set_result_f64, set_result_f32, set_result_i64, set_result_c128, set_result_c64
        generic :: set_result => set_result_f64, set_result_f32, set_result_i64, set_result_c128, set_result_c64
        procedure, private :: set_item_results_f64, set_item_results_f32, set_item_results_i64
        generic :: set_item_results => set_item_results_f64, set_item_results_f32, set_item_results_i64
    end type

    ! Some items, and the place for their terms. Its arrays are indexed by these numbers.
    type, public :: hetrun_chunk
        integer(c_int64_t) :: first_item, last_item, first_output, last_output
        ! Set this to have the items tried again.
        integer :: status = 0
        type(c_chunk), private :: raw
        integer(c_int64_t), private :: item_bytes, per_item
        integer, private :: type, input_type
        integer(c_int64_t), pointer, private :: spare(:) => null()
    contains
        procedure, private :: get_input_f64, get_input_f32, get_input_i64, get_input_i32
        generic :: get_input => get_input_f64, get_input_f32, get_input_i64, get_input_i32
        procedure, private :: get_sums_f64, get_sums_f32, get_sums_i64
        generic :: get_sums => get_sums_f64, get_sums_f32, get_sums_i64
        procedure, private :: get_item_outputs_f64, get_item_outputs_f32, get_item_outputs_i64
        generic :: get_item_outputs => get_item_outputs_f64, get_item_outputs_f32, get_item_outputs_i64
    end type

    abstract interface
        ! Called from many threads at once, so it must be `recursive` and save nothing.
        subroutine kernel(chunk)
            import :: hetrun_chunk
            type(hetrun_chunk), intent(inout) :: chunk
        end subroutine
    end interface

    type :: call_context
        procedure(kernel), pointer, nopass :: add
        type(c_sum) :: sum
        integer :: input_type
    end type

    ! call hetrun_open(runtime, [communicator,] status [, options])
    interface hetrun_open
        module procedure open_world, open_handle, open_f08
    end interface

    ! call hetrun_run(runtime, sum, add, status), or for a source: call hetrun_run(runtime, sum, status [, outside])
    interface hetrun_run
        module procedure run_callback, run_source
    end interface

    ! call hetrun_register(array, values [, place])
    interface hetrun_register
        module procedure register_f64, register_f32, register_i64, register_i32
    end interface

    interface
        integer(c_int) function c_open(communicator, options, runtime) bind(c, name='hetrun_open_fortran')
            import
            type(c_ptr), value :: communicator
            type(c_ptr), intent(in) :: options(*)
            type(c_ptr), intent(out) :: runtime
        end function

        integer(c_int) function c_run(runtime, sum) bind(c, name='hetrun_run')
            import
            type(c_ptr), value :: runtime
            type(c_sum), intent(in) :: sum
        end function

        integer(c_int) function c_refuse(runtime, cause) bind(c, name='hetrun_refuse_fortran')
            import
            type(c_ptr), value :: runtime
            character(kind=c_char), intent(in) :: cause(*)
        end function

        integer(c_int64_t) function c_columns(reduction, values, kept) bind(c, name='hetrun_columns')
            import
            integer(c_int32_t), value :: reduction
            integer(c_int64_t), value :: values, kept
        end function

        integer(c_int) function c_register(values, rows, row_bytes, place, array) bind(c, name='hetrun_register')
            import
            type(c_ptr), value :: values
            integer(c_int64_t), value :: rows, row_bytes
            integer(c_int32_t), value :: place
            type(c_ptr), intent(out) :: array
        end function

        subroutine c_mark_changed(array) bind(c, name='hetrun_mark_changed')
            import
            type(c_ptr), value :: array
        end subroutine

        subroutine c_unregister(array) bind(c, name='hetrun_unregister')
            import
            type(c_ptr), value :: array
        end subroutine

        subroutine c_close(runtime) bind(c, name='hetrun_close')
            import
            type(c_ptr), value :: runtime
        end subroutine

        type(c_ptr) function c_error_message() bind(c, name='hetrun_error_message')
            import
        end function

        subroutine c_abort(code) bind(c, name='hetrun_abort')
            import
            integer(c_int), value :: code
        end subroutine

        type(c_ptr) function c_warning(runtime, index) bind(c, name='hetrun_warning')
            import
            type(c_ptr), value :: runtime
            integer(c_int), value :: index
        end function

        integer(c_size_t) function strlen(text) bind(c)
            import
            type(c_ptr), value :: text
        end function
    end interface

contains

    subroutine open_world(runtime, status, options)
        type(hetrun_runtime), intent(out) :: runtime
        integer, intent(out) :: status
        character(*), intent(in), optional :: options(:)
        call open_on(runtime, c_null_ptr, status, options)
    end subroutine

    subroutine open_handle(runtime, communicator, status, options)
        type(hetrun_runtime), intent(out) :: runtime
        integer, intent(in) :: communicator
        integer, intent(out) :: status
        character(*), intent(in), optional :: options(:)
        integer(c_int), target :: handle
        handle = int(communicator, c_int)
        call open_on(runtime, c_loc(handle), status, options)
    end subroutine

    subroutine open_f08(runtime, communicator, status, options)
        type(hetrun_runtime), intent(out) :: runtime
        type(MPI_Comm), intent(in) :: communicator
        integer, intent(out) :: status
        character(*), intent(in), optional :: options(:)
        call open_handle(runtime, communicator%MPI_VAL, status, options)
    end subroutine

    subroutine open_on(runtime, communicator, status, options)
        type(hetrun_runtime), intent(out) :: runtime
        type(c_ptr), intent(in) :: communicator
        integer, intent(out) :: status
        character(*), intent(in), optional :: options(:)
        character(:, c_char), allocatable, target :: texts
        type(c_ptr), allocatable :: list(:)
        integer :: i
        texts = ''
        if (present(options)) then
            do i = 1, size(options)
                texts = texts // trim(options(i)) // c_null_char
            end do
        end if
        call make_list(texts, list)
        status = c_open(communicator, list, runtime%handle)
    end subroutine

    ! Makes a `list` for C of the strings in `texts`, each of which ends with a NUL.
    subroutine make_list(texts, list)
        character(*, c_char), intent(in), target :: texts
        type(c_ptr), allocatable, intent(out) :: list(:)
        integer :: start
        allocate(list(0))
        start = 1
        do while (start <= len(texts))
            list = [list, c_loc(texts(start:start))]
            start = start + index(texts(start:), c_null_char)
        end do
        list = [list, c_null_ptr]
    end subroutine

    ! Computes `sum`, whose terms `add` gives. All ranks get the same status.
    subroutine run_callback(runtime, sum, add, status)
        type(hetrun_runtime), intent(in) :: runtime
        type(hetrun_sum), intent(in) :: sum
        procedure(kernel) :: add
        integer, intent(out) :: status
        type(call_context), target :: context
        type(hetrun_sum) :: own
        status = look_up_arrays(runtime, sum, own)
        if (status /= HETRUN_OK) return
        if (own%is_complex) then
            status = refuse(runtime, 'a complex result needs a sum from source')
            return
        end if
        context%add => add
        context%sum = own%raw
        context%input_type = own%input_type
        context%sum%add = c_funloc(call_add)
        context%sum%context = c_loc(context)
        status = run(runtime, own, context%sum)
    end subroutine

    ! Computes `sum` from its source. For a scatter, `outside` counts the calls of add that missed the outputs.
    subroutine run_source(runtime, sum, status, outside)
        type(hetrun_runtime), intent(in) :: runtime
        type(hetrun_sum), intent(in) :: sum
        integer, intent(out) :: status
        integer(c_int64_t), intent(out), optional, target :: outside
        type(hetrun_sum) :: own
        type(c_sum) :: raw
        character(:), allocatable :: misfit
        status = look_up_arrays(runtime, sum, own)
        if (status /= HETRUN_OK) return
        if (own%is_complex .and. own%values == 0) own%values = 2
        if (.not. allocated(own%arrays)) allocate(own%arrays(0))
        raw = own%raw
        raw%type = own%input_type
        call count_outputs(own, raw%outputs, misfit)
        if (present(outside)) raw%outside = c_loc(outside)
        if (.not. allocated(own%source)) then
            status = refuse(runtime, 'the sum has no source, and hetrun_run was given no subroutine')
        else if (own%input_type < 0) then
            status = refuse(runtime, 'a sum from source needs set_input, on every rank')
        else if (any(raw%type == [HETRUN_I64, INPUT_I32]) .or. all(own%target_type /= [-1, raw%type]) &
                 .or. (own%raw%outputs > 0 .and. own%raw%type /= raw%type) .or. any(own%arrays%type /= raw%type)) then
            status = refuse(runtime, 'the input, targets, arrays and result of a source must be reals of one kind')
        else if (misfit /= '') then
            status = refuse(runtime, misfit)
        else
            status = run(runtime, own, raw)
        end if
    end subroutine

    ! Gives the `outputs` that the result holds, or else says why it or the indices do not fit the sum.
    subroutine count_outputs(sum, outputs, misfit)
        type(hetrun_sum), intent(in) :: sum
        integer(c_int64_t), intent(out) :: outputs
        character(:), allocatable, intent(out) :: misfit
        integer(c_int64_t) :: columns, parts
        character(100) :: each
        columns = c_columns(int(sum%reduction, c_int32_t), int(sum%values, c_int64_t), int(sum%kept, c_int64_t))
        parts = merge(2, 1, sum%is_complex)
        outputs = sum%raw%outputs / columns
        write(each, '(a, i0, a)') 'each output has ', columns, ' reals, '
        misfit = ''
        if (.not. allocated(sum%result_extents)) return
        if (mod(columns, parts) /= 0) then
            misfit = trim(each) // ' so the result cannot be complex'
        else if (.not. has_columns(sum%result_extents, columns / parts)) then
            misfit = trim(each) // ' which the first dimension of the result must hold'
        else if (allocated(sum%index_extents)) then
            if (product(sum%index_extents) /= sum%raw%outputs .or. .not. has_columns(sum%index_extents, columns)) then
                misfit = 'the indices must have the shape of the result'
            else if (sum%raw%outputs > 0 .and. .not. c_associated(sum%raw%indices)) then
                misfit = 'the indices must be contiguous'
            end if
        end if
    end subroutine

    ! Whether an array of these extents is flat with whole outputs, or its first dimensions make one.
    logical function has_columns(extents, columns)
        integer(c_int64_t), intent(in) :: extents(:), columns
        integer :: i
        has_columns = size(extents) == 1 .and. mod(product(extents), columns) == 0
        do i = 0, size(extents)
            if (product(extents(:i)) == columns) has_columns = .true.
        end do
    end function

    ! In place of a run, on a rank whose sum is wrong for this `cause`. All ranks get the error.
    integer function refuse(runtime, cause)
        type(hetrun_runtime), intent(in) :: runtime
        character(*), intent(in) :: cause
        refuse = c_refuse(runtime%handle, cause // c_null_char)
    end function

    ! Makes `own` a copy of `sum` with the rows that its registered arrays have now. Returns a status.
    integer function look_up_arrays(runtime, sum, own) result(status)
        type(hetrun_runtime), intent(in) :: runtime
        type(hetrun_sum), intent(in) :: sum
        type(hetrun_sum), intent(out) :: own
        character(*), parameter :: lapsed = ' is not registered any more, or never was; register it, and then call '
        own = sum
        status = HETRUN_OK
        if (allocated(sum%input_array)) then
            if (.not. is_registered(sum%input_array)) then
                status = refuse(runtime, 'the array of the input' // lapsed // 'set_input')
                return
            end if
            own%raw%input_array = sum%input_array%entry%handle
            own%raw%item_bytes = sum%input_array%entry%row_bytes
            own%items = sum%input_array%entry%rows
            own%input_type = sum%input_array%entry%type
        end if
        if (allocated(sum%target_array)) then
            if (.not. is_registered(sum%target_array)) then
                status = refuse(runtime, 'the array of the targets' // lapsed // 'set_targets')
                return
            end if
            own%raw%target_array = sum%target_array%entry%handle
            own%target_type = sum%target_array%entry%type
        end if
    end function

    ! Completes `raw` from the public components of `sum`, and computes it.
    integer function run(runtime, sum, raw)
        type(hetrun_runtime), intent(in) :: runtime
        type(hetrun_sum), intent(in) :: sum
        type(c_sum), intent(inout), target :: raw
        character(:, c_char), allocatable, target :: term, scatter, name, source, texts, setting_names, array_names
        type(c_ptr), allocatable, target :: parameters(:), names(:)
        type(c_setting), allocatable, target :: settings(:)
        type(c_lookup), allocatable, target :: arrays(:)
        real(c_double), allocatable, target :: periods(:)
        integer :: i
        raw%size = c_sizeof(sum%raw)
        raw%items = sum%items
        raw%step = sum%step
        raw%bound = sum%bound
        raw%reduction = sum%reduction
        raw%place = sum%place
        raw%target_place = sum%target_place
        raw%values = sum%values
        raw%kept = sum%kept
        raw%cutoff = sum%cutoff
        raw%dimensions = sum%dimensions
        raw%flags = HETRUN_INDICES_FROM_1 + merge(HETRUN_TO_ROOT, 0, sum%to_root) + merge(HETRUN_TILED, 0, sum%tiled) &
                    + merge(HETRUN_STRICT_MATH, 0, sum%strict_math) + merge(HETRUN_FAST_MATH, 0, sum%fast_math)
        call to_c(sum%gpu_term, term, raw%gpu_term)
        call to_c(sum%gpu_scatter, scatter, raw%gpu_scatter)
        call to_c(sum%name, name, raw%name)
        call to_c(sum%source, source, raw%source)
        if (allocated(sum%parameters)) then
            texts = ''
            do i = 1, size(sum%parameters)
                texts = texts // sum%parameters(i)%name // '=' // sum%parameters(i)%text // c_null_char
            end do
            call make_list(texts, parameters)
            raw%parameters = c_loc(parameters)
        end if
        if (allocated(sum%settings)) then
            call list_names(sum%settings, setting_names, names)
            settings = [(c_setting(names(i), sum%settings(i)%value), i = 1, size(sum%settings)), c_setting()]
            raw%settings = c_loc(settings)
        end if
        if (allocated(sum%arrays)) then
            call list_names(sum%arrays, array_names, names)
            arrays = [(sum%arrays(i)%array, i = 1, size(sum%arrays)), c_lookup()]
            arrays%name = names
            raw%arrays = c_loc(arrays)
        end if
        if (allocated(sum%periods)) then
            periods = sum%periods
            raw%period_count = size(periods)
            raw%periods = address_of(periods)
        end if
        ! An array without room for the items, or item results of another type than the result,
        ! are as good as none. The C side then tells all ranks.
        if (sum%items_with_input < raw%items) raw%input = c_null_ptr
        if (raw%outputs == 0 .and. sum%item_type >= 0) raw%type = sum%item_type
        if (sum%items_with_results < raw%items .or. sum%item_type /= raw%type) raw%item_results = c_null_ptr
        run = c_run(runtime%handle, raw)
    end function

    ! Makes a `list` for C of the names of `entries`, whose letters it keeps in `texts`.
    subroutine list_names(entries, texts, list)
        type(named), intent(in) :: entries(:)
        character(:, c_char), allocatable, target, intent(out) :: texts
        type(c_ptr), allocatable, intent(out) :: list(:)
        integer :: i
        texts = ''
        do i = 1, size(entries)
            texts = texts // entries(i)%name // c_null_char
        end do
        call make_list(texts, list)
    end subroutine

    ! Call this after a change to the array's values, on the ranks that changed them.
    subroutine hetrun_mark_changed(array)
        type(hetrun_array), intent(in) :: array
        if (is_registered(array)) call c_mark_changed(array%entry%handle)
    end subroutine

    ! Frees this rank's copy of the array. A sum that still names the array is refused.
    subroutine hetrun_unregister(array)
        type(hetrun_array), intent(inout) :: array
        if (.not. is_registered(array)) return
        call c_unregister(array%entry%handle)
        array%entry = array_entry(generation=array%generation + 1, next_free=free_entries)
        free_entries => array%entry
    end subroutine

    logical function is_registered(array)
        type(hetrun_array), intent(in) :: array
        is_registered = associated(array%entry)
        if (is_registered) is_registered = array%entry%generation == array%generation
    end function

    ! An array that is registered already gets these rows in place of its own, and its sums follow.
    subroutine register(array, address, extents, bits, type, place)
        type(hetrun_array), intent(inout) :: array
        type(c_ptr), intent(in) :: address
        integer(c_int64_t), intent(in) :: extents(:)
        integer, intent(in) :: bits, type
        integer, intent(in), optional :: place
        integer(c_int32_t) :: chosen
        chosen = HETRUN_EVERYWHERE
        if (present(place)) chosen = place
        if (is_registered(array)) then
            call c_unregister(array%entry%handle)
        else if (associated(free_entries)) then
            array%entry => free_entries
            free_entries => free_entries%next_free
        else
            allocate(array%entry)
        end if
        associate (entry => array%entry)
            array%generation = entry%generation
            entry%rows = product(extents(max(size(extents), 1):))
            entry%row_bytes = product(extents(:size(extents) - 1)) * (bits / 8)
            entry%type = type
            if (c_register(address, entry%rows, entry%row_bytes, chosen, entry%handle) /= HETRUN_OK) entry%handle = c_null_ptr
        end associate
    end subroutine

    subroutine register_f64(array, values, place)
        type(hetrun_array), intent(inout) :: array
        real(c_double), intent(in), target :: values(..)
        integer, intent(in), optional :: place
        call register(array, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_F64, place)
    end subroutine

    subroutine register_f32(array, values, place)
        type(hetrun_array), intent(inout) :: array
        real(c_float), intent(in), target :: values(..)
        integer, intent(in), optional :: place
        call register(array, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_F32, place)
    end subroutine

    subroutine register_i64(array, values, place)
        type(hetrun_array), intent(inout) :: array
        integer(c_int64_t), intent(in), target :: values(..)
        integer, intent(in), optional :: place
        call register(array, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_I64, place)
    end subroutine

    subroutine register_i32(array, values, place)
        type(hetrun_array), intent(inout) :: array
        integer(c_int32_t), intent(in), target :: values(..)
        integer, intent(in), optional :: place
        call register(array, address_of(values), shape(values, c_int64_t), storage_size(values), INPUT_I32, place)
    end subroutine

    subroutine hetrun_close(runtime)
        type(hetrun_runtime), intent(inout) :: runtime
        call c_close(runtime%handle)
        runtime%handle = c_null_ptr
    end subroutine

    ! The message of the latest error.
    function hetrun_error_message() result(text)
        character(:), allocatable :: text
        text = from_c(c_error_message())
    end function

    ! Prints the message of the latest error, and ends all ranks of the job with this exit status.
    subroutine hetrun_abort(status)
        use, intrinsic :: iso_fortran_env, only: error_unit, output_unit
        integer, intent(in) :: status
        integer :: ignored
        flush(output_unit, iostat=ignored)
        flush(error_unit, iostat=ignored)
        call c_abort(int(status, c_int))
    end subroutine

    ! The warning with this number, from 1, or '' after the last.
    function hetrun_warning(runtime, number) result(text)
        type(hetrun_runtime), intent(in) :: runtime
        integer, intent(in) :: number
        character(:), allocatable :: text
        text = from_c(c_warning(runtime%handle, int(number - 1, c_int)))
    end function

    recursive integer(c_int) function call_add(raw, address) bind(c, name='')
        type(c_chunk), intent(in) :: raw
        type(c_ptr), value :: address
        type(call_context), pointer :: context
        type(hetrun_chunk) :: chunk
        call c_f_pointer(address, context)
        chunk%raw = raw
        chunk%first_item = raw%first_item + 1
        chunk%last_item = raw%first_item + raw%items
        chunk%first_output = raw%first_output + 1
        chunk%last_output = raw%first_output + raw%outputs
        chunk%item_bytes = context%sum%item_bytes
        chunk%per_item = context%sum%item_outputs
        chunk%type = context%sum%type
        chunk%input_type = context%input_type
        call context%add(chunk)
        call_add = chunk%status
        if (associated(chunk%spare)) then
            deallocate(chunk%spare)
            call_add = -1
        end if
    end function

    ! `address`, if the kernel has asked for the right type. Otherwise it gets spare memory, and the
    ! chunk fails with -1.
    recursive type(c_ptr) function checked(chunk, is_right, address)
        class(hetrun_chunk), intent(inout) :: chunk
        logical, intent(in) :: is_right
        type(c_ptr), intent(in) :: address
        checked = address
        if (is_right) return
        if (.not. associated(chunk%spare)) then
            allocate(chunk%spare(1 + chunk%raw%outputs + (chunk%per_item + chunk%item_bytes) * chunk%raw%items))
            chunk%spare = 0
        end if
        checked = c_loc(chunk%spare)
    end function

    subroutine to_c(text, copy, address)
        character(:), allocatable, intent(in) :: text
        character(:, c_char), allocatable, target, intent(out) :: copy
        type(c_ptr), intent(inout) :: address
        if (.not. allocated(text)) return
        copy = text // c_null_char
        address = c_loc(copy)
    end subroutine

    function from_c(address) result(text)
        type(c_ptr), intent(in) :: address
        character(:), allocatable :: text
        character(kind=c_char), pointer :: letters(:)
        text = ''
        if (.not. c_associated(address)) return
        call c_f_pointer(address, letters, [strlen(address)])
        text = transfer(letters, repeat(' ', size(letters)))
    end function

    ! Null for an array with gaps, which the C side then refuses.
    type(c_ptr) function address_of(values)
        type(*), intent(in), target :: values(..)
        address_of = c_null_ptr
        if (is_contiguous(values) .and. size(values, kind=c_int64_t) > 0) address_of = c_loc(values)
    end function

    subroutine take_input(sum, address, extents, bits, input_type)
        class(hetrun_sum), intent(inout) :: sum
        type(c_ptr), intent(in) :: address
        integer(c_int64_t), intent(in) :: extents(:)
        integer, intent(in) :: bits, input_type
        sum%raw%input = address
        if (allocated(sum%input_array)) deallocate(sum%input_array)
        sum%items = product(extents(max(size(extents), 1):))
        sum%items_with_input = sum%items
        sum%input_type = input_type
        sum%raw%item_bytes = product(extents(:size(extents) - 1)) * (bits / 8)
    end subroutine

    subroutine set_input_array(sum, array)
        class(hetrun_sum), intent(inout) :: sum
        type(hetrun_array), intent(in) :: array
        sum%raw%input = c_null_ptr
        sum%input_array = array
    end subroutine

    subroutine take_targets(sum, address, extents, bits, target_type)
        class(hetrun_sum), intent(inout) :: sum
        type(c_ptr), intent(in) :: address
        integer(c_int64_t), intent(in) :: extents(:)
        integer, intent(in) :: bits, target_type
        sum%raw%targets = address
        if (allocated(sum%target_array)) deallocate(sum%target_array)
        sum%raw%target_count = product(extents(max(size(extents), 1):))
        sum%raw%target_bytes = product(extents(:size(extents) - 1)) * (bits / 8)
        sum%target_type = target_type
    end subroutine

    subroutine set_targets_f64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_double), intent(in), target :: values(..)
        call take_targets(sum, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_F64)
    end subroutine

    subroutine set_targets_f32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_float), intent(in), target :: values(..)
        call take_targets(sum, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_F32)
    end subroutine

    subroutine set_targets_array(sum, array)
        class(hetrun_sum), intent(inout) :: sum
        type(hetrun_array), intent(in) :: array
        sum%raw%targets = c_null_ptr
        sum%target_array = array
    end subroutine

    ! Finds the entry `i` with this name, and adds it if there is none.
    subroutine find_or_add(entries, name, i)
        type(named), allocatable, intent(inout) :: entries(:)
        character(*), intent(in) :: name
        integer, intent(out) :: i
        type(named), allocatable :: more(:)
        if (.not. allocated(entries)) allocate(entries(0))
        do i = 1, size(entries)
            if (entries(i)%name == name) return
        end do
        allocate(more(i))
        more(:i - 1) = entries
        more(i)%name = trim(name)
        call move_alloc(more, entries)
    end subroutine

    ! Gives the source a constant, in place of any that has this name.
    subroutine set_parameter_text(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name, value
        integer :: i
        call find_or_add(sum%parameters, name, i)
        sum%parameters(i)%text = trim(adjustl(value))
    end subroutine

    subroutine set_parameter_f64(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        real(c_double), intent(in) :: value
        character(32) :: text
        write(text, '(es32.16e3)') value
        call set_parameter_text(sum, name, text)
    end subroutine

    subroutine set_parameter_f32(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        real(c_float), intent(in) :: value
        call set_parameter_f64(sum, name, real(value, c_double))
    end subroutine

    subroutine set_parameter_integer(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        integer, intent(in) :: value
        character(32) :: text
        write(text, '(i0)') value
        call set_parameter_text(sum, name, text)
    end subroutine

    ! Gives the source a real, in place of any that has this name. A new value compiles nothing.
    subroutine set_f64(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        real(c_double), intent(in) :: value
        integer :: i
        call find_or_add(sum%settings, name, i)
        sum%settings(i)%value = value
    end subroutine

    subroutine set_f32(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        real(c_float), intent(in) :: value
        call set_f64(sum, name, real(value, c_double))
    end subroutine

    subroutine set_integer(sum, name, value)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        integer, intent(in) :: value
        call set_f64(sum, name, real(value, c_double))
    end subroutine

    ! The source's NAME(i, j) is values(j + 1, i + 1), as its item[j] is input(j + 1, i + 1).
    subroutine take_array(sum, name, address, extents, type)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        type(c_ptr), intent(in) :: address
        integer(c_int64_t), intent(in) :: extents(:)
        integer, intent(in) :: type
        integer :: i
        call find_or_add(sum%arrays, name, i)
        sum%arrays(i)%array%values = address
        sum%arrays(i)%array%rows = product(extents(max(size(extents), 1):))
        sum%arrays(i)%array%columns = product(extents(:size(extents) - 1))
        sum%arrays(i)%type = type
    end subroutine

    subroutine set_array_f64(sum, name, values)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        real(c_double), intent(in), target :: values(..)
        call take_array(sum, name, address_of(values), shape(values, c_int64_t), HETRUN_F64)
    end subroutine

    subroutine set_array_f32(sum, name, values)
        class(hetrun_sum), intent(inout) :: sum
        character(*), intent(in) :: name
        real(c_float), intent(in), target :: values(..)
        call take_array(sum, name, address_of(values), shape(values, c_int64_t), HETRUN_F32)
    end subroutine

    ! Each element gets the number of the item behind that of the result: from 1, or 0 for none.
    subroutine set_indices(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int64_t), intent(inout), target :: values(..)
        sum%raw%indices = address_of(values)
        sum%index_extents = shape(values, c_int64_t)
    end subroutine

    ! `raw%outputs` counts reals, until a sum from source divides it by those of one output.
    subroutine take_result(sum, address, extents, type, is_complex)
        class(hetrun_sum), intent(inout) :: sum
        type(c_ptr), intent(in) :: address
        integer(c_int64_t), intent(in) :: extents(:)
        integer, intent(in) :: type
        logical, intent(in) :: is_complex
        sum%raw%result = address
        sum%raw%outputs = product(extents) * merge(2, 1, is_complex)
        sum%raw%type = type
        sum%result_extents = extents
        sum%is_complex = is_complex
    end subroutine

    subroutine set_result_c128(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        complex(c_double_complex), intent(inout), target :: values(..)
        call take_result(sum, address_of(values), shape(values, c_int64_t), HETRUN_F64, .true.)
    end subroutine

    subroutine set_result_c64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        complex(c_float_complex), intent(inout), target :: values(..)
        call take_result(sum, address_of(values), shape(values, c_int64_t), HETRUN_F32, .true.)
    end subroutine

    subroutine take_item_results(sum, address, extents, item_type)
        class(hetrun_sum), intent(inout) :: sum
        type(c_ptr), intent(in) :: address
        integer(c_int64_t), intent(in) :: extents(:)
        integer, intent(in) :: item_type
        sum%raw%item_results = address
        sum%items_with_results = product(extents(max(size(extents), 1):))
        sum%raw%item_outputs = product(extents(:size(extents) - 1))
        sum%item_type = item_type
    end subroutine

    subroutine set_input_f64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_double), intent(in), target :: values(..)
        call take_input(sum, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_F64)
    end subroutine

    subroutine set_state_f64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_double), intent(in), target :: values(..)
        sum%raw%state = address_of(values)
        sum%raw%state_bytes = size(values, kind=c_int64_t) * (storage_size(values) / 8)
    end subroutine

    recursive subroutine get_input_f64(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        real(c_double), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%input_type == HETRUN_F64, chunk%raw%input), values, &
                         [chunk%item_bytes / (storage_size(values) / 8), chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine

    subroutine set_input_f32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_float), intent(in), target :: values(..)
        call take_input(sum, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_F32)
    end subroutine

    subroutine set_state_f32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_float), intent(in), target :: values(..)
        sum%raw%state = address_of(values)
        sum%raw%state_bytes = size(values, kind=c_int64_t) * (storage_size(values) / 8)
    end subroutine

    recursive subroutine get_input_f32(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        real(c_float), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%input_type == HETRUN_F32, chunk%raw%input), values, &
                         [chunk%item_bytes / (storage_size(values) / 8), chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine

    subroutine set_input_i64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int64_t), intent(in), target :: values(..)
        call take_input(sum, address_of(values), shape(values, c_int64_t), storage_size(values), HETRUN_I64)
    end subroutine

    subroutine set_state_i64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int64_t), intent(in), target :: values(..)
        sum%raw%state = address_of(values)
        sum%raw%state_bytes = size(values, kind=c_int64_t) * (storage_size(values) / 8)
    end subroutine

    recursive subroutine get_input_i64(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        integer(c_int64_t), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%input_type == HETRUN_I64, chunk%raw%input), values, &
                         [chunk%item_bytes / (storage_size(values) / 8), chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine

    subroutine set_input_i32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int32_t), intent(in), target :: values(..)
        call take_input(sum, address_of(values), shape(values, c_int64_t), storage_size(values), INPUT_I32)
    end subroutine

    subroutine set_state_i32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int32_t), intent(in), target :: values(..)
        sum%raw%state = address_of(values)
        sum%raw%state_bytes = size(values, kind=c_int64_t) * (storage_size(values) / 8)
    end subroutine

    recursive subroutine get_input_i32(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        integer(c_int32_t), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%input_type == INPUT_I32, chunk%raw%input), values, &
                         [chunk%item_bytes / (storage_size(values) / 8), chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine

    subroutine set_result_f64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_double), intent(inout), target :: values(..)
        call take_result(sum, address_of(values), shape(values, c_int64_t), HETRUN_F64, .false.)
    end subroutine

    subroutine set_item_results_f64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_double), intent(inout), target :: values(..)
        call take_item_results(sum, address_of(values), shape(values, c_int64_t), HETRUN_F64)
    end subroutine

    recursive subroutine get_sums_f64(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        real(c_double), pointer, intent(out) :: values(:)
        call c_f_pointer(checked(chunk, chunk%type == HETRUN_F64, chunk%raw%sums), values, [chunk%raw%outputs])
        values(chunk%first_output:) => values
    end subroutine

    recursive subroutine get_item_outputs_f64(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        real(c_double), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%type == HETRUN_F64, chunk%raw%item_outputs), values, &
                         [chunk%per_item, chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine

    subroutine set_result_f32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_float), intent(inout), target :: values(..)
        call take_result(sum, address_of(values), shape(values, c_int64_t), HETRUN_F32, .false.)
    end subroutine

    subroutine set_item_results_f32(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        real(c_float), intent(inout), target :: values(..)
        call take_item_results(sum, address_of(values), shape(values, c_int64_t), HETRUN_F32)
    end subroutine

    recursive subroutine get_sums_f32(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        real(c_float), pointer, intent(out) :: values(:)
        call c_f_pointer(checked(chunk, chunk%type == HETRUN_F32, chunk%raw%sums), values, [chunk%raw%outputs])
        values(chunk%first_output:) => values
    end subroutine

    recursive subroutine get_item_outputs_f32(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        real(c_float), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%type == HETRUN_F32, chunk%raw%item_outputs), values, &
                         [chunk%per_item, chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine

    subroutine set_result_i64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int64_t), intent(inout), target :: values(..)
        call take_result(sum, address_of(values), shape(values, c_int64_t), HETRUN_I64, .false.)
    end subroutine

    subroutine set_item_results_i64(sum, values)
        class(hetrun_sum), intent(inout) :: sum
        integer(c_int64_t), intent(inout), target :: values(..)
        call take_item_results(sum, address_of(values), shape(values, c_int64_t), HETRUN_I64)
    end subroutine

    recursive subroutine get_sums_i64(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        integer(c_int64_t), pointer, intent(out) :: values(:)
        call c_f_pointer(checked(chunk, chunk%type == HETRUN_I64, chunk%raw%sums), values, [chunk%raw%outputs])
        values(chunk%first_output:) => values
    end subroutine

    recursive subroutine get_item_outputs_i64(chunk, values)
        class(hetrun_chunk), intent(inout) :: chunk
        integer(c_int64_t), pointer, intent(out) :: values(:, :)
        call c_f_pointer(checked(chunk, chunk%type == HETRUN_I64, chunk%raw%item_outputs), values, &
                         [chunk%per_item, chunk%raw%items])
        values(1:, chunk%first_item:) => values
    end subroutine
end module
